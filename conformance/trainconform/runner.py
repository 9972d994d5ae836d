"""Runs the selected clauses through pytest."""

import contextlib
import json
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace

import psutil
import pytest

from trainconform import collected, plugin
from trainconform.clauses import RUN_CLAUSES
from trainconform.errors import UsageError
from trainconform.harness.loading import Graded
from trainconform.judge import Judge
from trainconform.pytest_suite import JUDGES, RESULT_PROPERTY
from trainconform.report.terminal import LiveProgress
from trainconform.result import Outcome, Result
from trainconform.sealed import run_pytest
from trainconform.settings import Settings
from trainconform.spec import matches

_INTERRUPTED = "the run was interrupted before this clause had a verdict"
# Slowest first. The clauses of one area share control runs, as long as one worker has them.
# `monitor`, `autotune` and `loader` mostly wait. So they run beside the ranks that can best use their core:
# those of `*-ends-job`, which are new Pythons.
_SLOW = (
    ("parallel.*-ends-job", "parallel"),
    ("monitor", "autotune", "loader", "crash"),
    ("resume",),
    ("snapshot",),
)


class _Controller:
    """A pytest plugin that gathers results, which under xdist arrive from the workers.

    So does the backend's description. To load it here too would hold the workers up by one more import.
    """

    def __init__(self, total: int, opened: contextlib.ExitStack) -> None:
        self.results: dict[str, Result] = {}
        self.backend: Graded | None = None
        self.refusal = ""
        self.output_error: OSError | None = None
        self._total, self._opened = total, opened
        self._stdout = sys.stdout
        self._progress: LiveProgress | None = None
        self._judges: dict[str, Judge | UsageError] = {}
        self._is_interrupted = False
        self._older_children = set(psutil.Process().children())

    def load_here(self, settings: Settings) -> None:
        """For a run without workers."""
        judge = self._opened.enter_context(contextlib.closing(Judge(settings)))
        self._judges[repr(settings)] = judge
        self._progress_of(judge.backend)

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[JUDGES] = self._judges

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if self.backend is None and isinstance(excinfo.value, OSError):
            self.output_error = excinfo.value

    def pytest_keyboard_interrupt(self) -> None:
        self._is_interrupted = True
        # If the signal came to us alone, xdist would wait ten seconds for its workers.
        for worker in set(psutil.Process().children()) - self._older_children:
            with contextlib.suppress(psutil.Error):
                worker.send_signal(signal.SIGINT)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        clause_id, carried = _clause_of(report.nodeid), dict(report.user_properties)
        self.refusal = self.refusal or str(carried.get(plugin.REFUSAL_PROPERTY, ""))
        if report.when == "setup" and plugin.BACKEND_PROPERTY in carried:
            self._progress_of(Graded(**json.loads(str(carried[plugin.BACKEND_PROPERTY])))).start(clause_id)
        if RESULT_PROPERTY in carried:
            self.add(Result.from_dict(json.loads(str(carried[RESULT_PROPERTY]))))
        elif report.failed:
            self.add(_suite_error(clause_id, "the suite's worker failed", report.longreprtext))

    def _progress_of(self, backend: Graded) -> LiveProgress:
        if self._progress is None:
            with contextlib.redirect_stdout(self._stdout):
                self._progress = self._opened.enter_context(LiveProgress(backend, self._total))
            self.backend = backend
            for result in self.results.values():
                self._progress.finish(result)
        return self._progress

    def add(self, result: Result) -> None:
        # After a signal, a clause's failure may be the signal's doing.
        if result.clause not in self.results and not self._is_interrupted:
            self.results[result.clause] = result
            if self._progress:
                self._progress.finish(result)


def run_clauses(settings: Settings, workers: int) -> tuple[Graded, list[Result], bool]:
    """The backend, one result for each clause in the spec's order, and whether a signal cut the run short.

    If it came before any clause had a verdict, there is nothing to report: that raises KeyboardInterrupt.
    If no worker can load the backend, that raises UsageError.
    """
    clauses = settings.clauses
    workers = min(workers, len(clauses))
    with contextlib.ExitStack() as opened:
        controller = _Controller(len(clauses), opened)
        if workers == 1:
            controller.load_here(settings)
        status, chatter = run_pytest(_arguments(settings, workers), controller)
        backend, results = controller.backend, controller.results
        if controller.output_error:
            raise controller.output_error
        if status == pytest.ExitCode.INTERRUPTED:
            if backend is None or all(result.outcome.is_skip for result in results.values()):
                raise KeyboardInterrupt
            return backend, [results.get(clause_id) or _unfinished(clause_id) for clause_id in clauses], True
        if backend is None:
            raise UsageError(controller.refusal or f"pytest ran no clause\n{chatter[-4000:]}")
        for clause_id in clauses:
            controller.add(_suite_error(clause_id, "pytest did not run this clause", chatter[-4000:]))
    return backend, [results[clause_id] for clause_id in clauses], False


def _arguments(settings: Settings, workers: int) -> list[str]:
    ordered = replace(settings, clauses=_in_shares(settings.clauses, workers))
    option = f"{plugin.OPTION}={json.dumps(asdict(ordered))}"
    parallel = ["-p", "xdist.plugin", "-n", str(workers), "--dist=worksteal"] if workers > 1 else []
    return [collected.__file__, "-p", plugin.__name__, option, *parallel]


def _in_shares(clauses: Sequence[str], workers: int) -> Sequence[str]:
    """An order in which each worker starts on a slow area, so that only quick clauses are left at the end.

    xdist gives each worker an equal stretch of the list. One that runs out takes from the end of another's.
    """
    if workers == 1:
        return clauses
    shares: list[list[str]] = [[] for _ in range(workers)]
    for index, globs in enumerate(_SLOW):
        slow = dict.fromkeys(each for glob in globs for each in clauses if matches(glob, each))
        shares[index % workers] += slow
    quick = [each for each in clauses if not any(each in share for share in shares)]
    ordered: list[str] = []
    for count, share in enumerate(shares, 1):
        room = max(0, count * len(clauses) // workers - len(ordered) - len(share))
        ordered += share + quick[:room]
        del quick[:room]
    return ordered + quick


def _clause_of(nodeid: str) -> str:
    return nodeid.rpartition("[")[2].rstrip("]")


def _unfinished(clause_id: str) -> Result:
    return Result(clause_id, RUN_CLAUSES[clause_id].level, Outcome.NOT_RUN, _INTERRUPTED)


def _suite_error(clause_id: str, message: str, output: str) -> Result:
    return Result(clause_id, RUN_CLAUSES[clause_id].level, Outcome.ERROR, message, output=output)
