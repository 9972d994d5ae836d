"""Runs the selected clauses through pytest."""

import contextlib
import json
import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import psutil
import pytest

from trainconform import collected, plugin
from trainconform.clauses import RUN_CLAUSES
from trainconform.judge import Judge
from trainconform.pytest_suite import JUDGES, RESULT_PROPERTY
from trainconform.result import Outcome, Result
from trainconform.sealed import run_pytest

_INTERRUPTED = "the run was interrupted before this clause had a verdict"
# Slowest first. The clauses of one area share control runs, as long as one worker has them.
# `monitor` and `autotune` mostly wait, so they run while the ranks of `parallel` can use the core.
_SLOW_AREAS = (("parallel",), ("monitor", "autotune", "crash"), ("resume",), ("snapshot",))


class _Controller:
    """A pytest plugin that gathers results, which under xdist arrive from the workers."""

    def __init__(
        self, judge: Judge, on_start: Callable[[str], None], on_result: Callable[[Result], None]
    ) -> None:
        self.results: dict[str, Result] = {}
        self._is_interrupted = False
        self._older_children = set(psutil.Process().children())
        self._judge = judge
        self._on_start = on_start
        self._on_result = on_result

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash.setdefault(JUDGES, {})[repr(self._judge.settings)] = self._judge

    def pytest_keyboard_interrupt(self) -> None:
        self._is_interrupted = True
        # If the signal came to us alone, xdist would wait ten seconds for its workers.
        for worker in set(psutil.Process().children()) - self._older_children:
            with contextlib.suppress(psutil.Error):
                worker.send_signal(signal.SIGINT)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._on_start(_clause_of(nodeid))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        clause_id = _clause_of(report.nodeid)
        carried = dict(report.user_properties).get(RESULT_PROPERTY)
        if carried is not None:
            self.add(Result.from_dict(json.loads(str(carried))))
        elif report.failed:
            self.add(_suite_error(clause_id, "the suite's worker failed", report.longreprtext))

    def add(self, result: Result) -> None:
        # After a signal, a clause's failure may be the signal's doing.
        if result.clause not in self.results and not self._is_interrupted:
            self.results[result.clause] = result
            self._on_result(result)


def run_clauses(
    judge: Judge, workers: int, on_start: Callable[[str], None], on_result: Callable[[Result], None]
) -> tuple[list[Result], bool]:
    """One result for each selected clause, in the spec's order, and whether a signal cut the run short.

    If it came before any clause had a verdict, there is nothing to report: that raises KeyboardInterrupt.
    """
    clauses = judge.settings.clauses
    workers = min(workers, len(clauses))
    if workers > 1:
        # Each worker loads the backend for itself.
        judge.close()
    controller = _Controller(judge, on_start, on_result)
    status, chatter = run_pytest(_arguments(judge, workers), controller)
    if status == pytest.ExitCode.INTERRUPTED:
        if all(result.outcome.is_skip for result in controller.results.values()):
            raise KeyboardInterrupt
        return [controller.results.get(clause_id) or _unfinished(clause_id) for clause_id in clauses], True
    for clause_id in clauses:
        controller.add(_suite_error(clause_id, "pytest did not run this clause", chatter[-4000:]))
    return [controller.results[clause_id] for clause_id in clauses], False


def _arguments(judge: Judge, workers: int) -> list[str]:
    ordered = replace(judge.settings, clauses=_in_shares(judge.settings.clauses, workers))
    settings = f"{plugin.OPTION}={json.dumps(asdict(ordered))}"
    parallel = ["-p", "xdist.plugin", "-n", str(workers), "--dist=worksteal"] if workers > 1 else []
    return [collected.__file__, "-p", plugin.__name__, settings, *parallel]


def _in_shares(clauses: Sequence[str], workers: int) -> Sequence[str]:
    """An order in which each worker starts on a slow area, so that only quick clauses are left at the end.

    xdist gives each worker an equal stretch of the list. One that runs out takes from the end of another's.
    """
    if workers == 1:
        return clauses
    shares: list[list[str]] = [[] for _ in range(workers)]
    for index, areas in enumerate(_SLOW_AREAS):
        shares[index % workers] += [
            each for area in areas for each in clauses if RUN_CLAUSES[each].area == area
        ]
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
