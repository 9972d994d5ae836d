"""The uninterrupted runs of the command: their saves, and how a later run compares with them."""

import errno
import os
from collections.abc import Collection, Hashable
from dataclasses import replace
from pathlib import Path

from trainconform.audit.checkpoints.layout import Layout, SavedFile, learn_layout
from trainconform.audit.checkpoints.limit import FirstLimit, KnownLimit
from trainconform.audit.checkpoints.results import (
    ChosenResults,
    NamedResults,
    choose_results,
    ends_at_another_step,
)
from trainconform.audit.checkpoints.resume_point import ResumePoint, ResumePointFinder
from trainconform.audit.checkpoints.saves import Save, find_saves
from trainconform.audit.plan import DEFAULT_TIMEOUT, AuditPlan
from trainconform.audit.record.command import SYSTEM_TEMPORARY
from trainconform.audit.record.earlier_outputs import first_clean_run
from trainconform.audit.record.network import names_a_launcher, names_this_machine
from trainconform.audit.record.usage_errors import raise_no_checkpoint, require_results, require_success
from trainconform.audit.record.warm import WarmStartFailed, warm_start_for
from trainconform.audit.record.workers import WorkerPool
from trainconform.audit.runs import FOLDER, CommandRun, Placement, RunSpec, WarmStart
from trainconform.audit.values.comparer import Comparer
from trainconform.audit.values.comparison import Comparison
from trainconform.faults.history import TEMPORARY, Kind
from trainconform.faults.state import FolderState, is_under

_MAX_RUNS = 4
_MIN_TIMEOUT = 30.0
_TIMEOUT_FACTOR = 10
_WARM_TIMEOUT_FACTOR = 3


class Baseline:
    """Creating it runs the command twice, and raises `UsageError` if the command cannot be audited."""

    def __init__(self, plan: AuditPlan, pool: WorkerPool) -> None:
        self._plan, self._pool = plan, pool
        named = NamedResults([f"{FOLDER}/{glob}" if plan.has_out else glob for glob in plan.globs])
        self.spec = RunSpec(
            {},
            plan.timeout or DEFAULT_TIMEOUT,
            Placement.NEITHER if plan.store else Placement.TEMPORARY,
            what="uninterrupted run",
            report_imports=True,
            limit=FirstLimit(plan.saves) if plan.saves else None,
            results=named if plan.results else None,
        )
        """Every later run starts from a copy of this."""
        self.needs_one_filesystem = False
        self.chosen: ChosenResults | None = None
        """The result, if the user named none."""
        self.ignored: dict[str, None] = {}
        """The values that comparisons have ignored, for the current clause's note."""
        self.needs_network = names_this_machine(plan.command)
        """Whether the command cannot run on a network of loopback alone."""
        pool.use_private_network(names_a_launcher(plan.command) and not self.needs_network)
        untried, self.first = self.spec, self._run_and_place_folders()
        if self.first.status != 0 and pool.has_private_network:
            self._leave_private_network()
            self.spec = replace(untried, what="uninterrupted run, on the machine's network")
            self.first = self._run_and_place_folders()
        self.ranks = self.first.ranks
        require_success(self.first, plan)
        require_results(self.first, plan)
        self.spec = replace(
            self.spec,
            what=untried.what,
            report_imports=False,
            limit=self.spec.limit if self.first.is_cut else None,
        )

        # Each shortcut is kept only if it reproduces the first run, which took none.
        workers, warm = pool.usable(self.first), warm_start_for(self.first)
        if self.ranks and not (self.needs_network or pool.has_private_network):
            pool.use_private_network(True)  # a wrapper hid the launcher
        is_untried = pool.has_private_network and not names_a_launcher(plan.command)
        for count, is_warm in dict.fromkeys([(workers, bool(warm)), (workers, False), (1, False)]):
            if self._record(count, warm if is_warm else None):
                break
        else:
            if is_untried and self.recorded.status != 0:
                self._leave_private_network()
                self._record(1, None)
        require_success(self.recorded, plan)
        require_results(self.recorded, plan)
        usual = self.first.seconds
        if self.ranks and self.recorded.spec.warm:
            # Ranks hang where one process would crash, and most of the first run went into imports.
            usual = max(self.recorded.seconds, usual * _WARM_TIMEOUT_FACTOR / _TIMEOUT_FACTOR)
        timeout = plan.timeout or max(_MIN_TIMEOUT, _TIMEOUT_FACTOR * usual)
        self.spec = replace(self.recorded.spec, timeout=timeout, watch_mmap=self.history.uses_mmap)
        self.spec = replace(self.spec, results=self.chosen or self.spec.results, parallel=False)

        self.runs = [self.first, self.recorded]
        self.saves: list[Save] = []
        if self.recorded.pids and not self.history.blind_spots:
            layout = learn_layout(self.recorded, self.first)
            self._set_layout(layout or raise_no_checkpoint(self.recorded, plan))
            self.recordings[1:] = filter(self._matches_recorded, self.recordings[1:])

    def _leave_private_network(self) -> None:
        self.needs_network = True
        self._pool.use_private_network(False)

    def _run(self) -> CommandRun:
        return self._pool.run({0: self.spec})[0]

    def _first_run(self) -> CommandRun:
        if not self._plan.runs_in_a_copy:
            return self._run()
        run = first_clean_run(lambda view: self._pool.run({0: replace(self.spec, view=view)})[0])
        self.spec = replace(self.spec, view=run.spec.view)
        return run

    def _run_and_place_folders(self) -> CommandRun:
        """Keep `{out}` and the temporary folder on different filesystems, if the command can work that way.

        On a cluster, checkpoints are not on the node's own disk, so a move from there is a non-atomic copy.
        """
        run = self._first_run()
        history = run.history
        uses_tmpdir = history.partial or any(each.name.startswith(TEMPORARY) for each in history.operations)
        if run.status == 0 and run.cross_filesystem and any(map(_is_in_system_temporary, _moved_in(run))):
            self.spec = replace(self.spec, placement=Placement.OUTPUT)
            run, uses_tmpdir = self._run(), True
        if run.status and run.cross_filesystem and uses_tmpdir:
            # Without EXDEV, the other filesystem was probably too small or mounted noexec.
            last = [each.error for each in run.history.operations if each.kind != Kind.REMOVE][-1:]
            self.needs_one_filesystem = last == ["EXDEV"] or os.strerror(errno.EXDEV) in run.output
            self.spec = replace(self.spec, placement=Placement.NEITHER)
            run = self._first_run()
        return run

    def _record(self, workers: int, warm: WarmStart | None) -> bool:
        """Make an uninterrupted run on each worker, and say whether they are like the first."""
        timeout = min(self.spec.timeout, _WARM_TIMEOUT_FACTOR * self.first.seconds + 10)
        spec = replace(self.spec, warm=warm, timeout=timeout) if warm else self.spec
        try:
            self.recordings = self._pool.run(dict.fromkeys(range(workers), spec))
            """One per worker: a checkpoint may contain its own path, so a worker restarts from its own."""
        except WarmStartFailed:
            return False
        self.recorded, self.history = self.recordings[0], self.recordings[0].history
        if any(run.status != 0 for run in self.recordings):
            return False
        layout = None if self._plan.results else self._choose_results()
        self.comparer = Comparer(
            self._plan.rtol,
            self._plan.ignore,
            self._plan.resume_args,
            self.chosen.decides if self.chosen else None,
        )
        self.between_runs = self.comparer.learn(self.first.for_comparison(), self.recorded.for_comparison())
        is_alike = not self.between_runs.differences
        self.why_no_result = "" if is_alike or not layout else self._why_no_result(layout)
        """Why the result that the audit chose may differ between correct runs."""
        if self.why_no_result:
            self.between_runs = Comparison()
        return is_alike and not (warm and _kinds_of_change(self.first) != _kinds_of_change(self.recorded))

    def _why_no_result(self, layout: Layout) -> str:
        if self.between_runs.as_bytes:
            return "its weights are in an unknown format, whose bytes differ between runs"
        saves_vary = len(layout.main_files(self.history)) != len(layout.main_files(self.first.history))
        if (saves_vary and self.chosen and self.chosen.is_checkpoint) or self.ends_elsewhere(
            self.first, layout
        ):
            return "its last checkpoint is of a different step in each run, as when saves are on a timer"
        return ""

    def ends_elsewhere(self, run: CommandRun, layout: Layout) -> bool:
        """Whether the result is the last checkpoint, and that run's is of another step."""
        is_checkpoint = bool(self.chosen and self.chosen.is_checkpoint)
        return is_checkpoint and ends_at_another_step(layout, self.history, run.results)

    def _choose_results(self) -> Layout:
        layout = learn_layout(self.recorded, self.first) or raise_no_checkpoint(self.recorded, self._plan)
        self.chosen = choose_results(self.history, layout, find_saves(self.history, layout))
        for run in (self.first, *self.recordings):
            run.results = self.chosen(run.history)
        return layout

    def _set_layout(self, layout: Layout) -> None:
        self.layout, self.saves = layout, find_saves(self.history, layout)
        self.saves_vary = len(layout.main_files(self.first.history)) != len(self.saves)
        """Whether the runs made different numbers of saves, as when a command saves on a timer."""
        finder = ResumePointFinder(layout, self.saves, self.saves_vary or self.recorded.is_cut)
        self._finder = finder
        self._resume_points: dict[tuple[int, float], ResumePoint] = {}
        if self.recorded.is_cut:
            self.spec = replace(self.spec, limit=KnownLimit(len(self.saves), layout, finder))

    def saves_like(self, main: SavedFile) -> set[int]:
        """The numbers of the saves that another run's main file may be, by its content."""
        return self._finder.identify(main)

    def tells_saves_apart(self) -> bool:
        """Whether it can be seen which save another run has made."""
        return self._finder.recognizes(self.first.history)

    def resume_point(self, restart: CommandRun) -> ResumePoint:
        # As a key, the run itself would stay in memory and on disk.
        if (key := (restart.worker, restart.began)) not in self._resume_points:
            self._resume_points[key] = self._finder.find(restart)
        return self._resume_points[key]

    def _matches_recorded(self, other: CommandRun) -> bool:
        """A kill point is an index into the operations, so it must mean the same on every worker."""

        def shape(run: CommandRun) -> list[Hashable]:
            names, logs = self.layout.names, self.layout.logs
            # Log lines contain times, so their lengths vary. No kill point falls inside one.
            return [
                (each.kind, names.pattern(each.name), names.family(each.name) in logs or each.span, each.seen)
                for each in run.history.operations
            ]

        files = self.recorded.for_comparison(), other.for_comparison()
        return shape(other) == shape(self.recorded) and not self.comparer.compare(*files).differences

    def update_layout(self, read: Collection[str]) -> None:
        """Find the saves again, knowing which files a restart has read."""
        self._set_layout(learn_layout(self.recorded, self.first, read) or self.layout)
        if self.chosen and self.chosen.is_checkpoint:
            # A copy that no restart needs, such as the best model, may rightly lag after a kill.
            needed = {key: name for key, name in self.chosen.families.items() if self.layout.is_read(name)}
            self.chosen = replace(self.chosen, families=needed or self.chosen.families)

    def result_of(self, run: CommandRun) -> FolderState:
        names = self.chosen.families.values() if self.chosen else run.results
        return {name: entry for name, entry in run.results.items() if name in names}

    def run_again(self) -> None:
        self.runs.append(run := self._run())
        if run.status == 0:
            self.comparer.learn(self.recorded.for_comparison(), run.for_comparison())

    def compare(self, expected: CommandRun, actual: CommandRun) -> Comparison:
        """Compare the results of two runs."""
        files = (
            expected.for_comparison(self.result_of(expected)),
            actual.for_comparison(self.result_of(actual)),
        )
        resumed = expected.spec.resume or actual.spec.resume
        found = self.comparer.compare(*files, resumed)
        only_clocks = found.differences and all(each.may_be_a_clock for each in found.differences)
        if only_clocks and len(self.runs) < _MAX_RUNS:
            # Two quick runs can get the same coarse timestamp. A later run shows whether it varies.
            self.run_again()
            found = self.comparer.compare(*files, resumed)
        self.ignored |= dict.fromkeys(found.ignored)
        return found

    def why_incomparable(self) -> str:
        """Why results cannot be compared, or "" if they can."""
        if self.between_runs.differences:
            return "two uninterrupted runs differ, so seed the command or give --rtol; see audit.repeatable"
        if not self.between_runs.compared:
            return "the result has no value left to compare; see audit.repeatable"
        return ""

    def moves_from_temporary(self) -> bool:
        return any(
            path.startswith(TEMPORARY) or _is_in_system_temporary(path) for path in _moved_in(self.recorded)
        )


def _kinds_of_change(run: CommandRun) -> set[tuple[Kind, int]]:
    """What it did to its folder and at which depth. The names and the order may vary between any two runs."""
    return {(each.kind, each.name.count("/")) for each in run.history.operations if each.changes}


def _moved_in(run: CommandRun) -> list[str]:
    """The paths outside the run's folder that were renamed into it."""
    renames = (each for each in run.history.operations if each.kind == Kind.RENAME and not each.error)
    return [each.source for each in renames if each.source.startswith(("/", TEMPORARY))]


def _is_in_system_temporary(path: str) -> bool:
    return any(is_under(path, str(each)) for each in SYSTEM_TEMPORARY) and not is_under(path, str(Path.cwd()))
