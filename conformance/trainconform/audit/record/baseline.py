"""The uninterrupted runs of the command: their saves, and how a later run compares with them."""

import errno
import os
from collections.abc import Collection, Hashable
from dataclasses import replace
from functools import cache
from pathlib import Path

from trainconform.audit.checkpoints.layout import Layout, learn_layout
from trainconform.audit.checkpoints.resume_point import ResumePointFinder
from trainconform.audit.checkpoints.saves import Save, find_saves
from trainconform.audit.plan import DEFAULT_TIMEOUT, AuditPlan
from trainconform.audit.record.command import SYSTEM_TEMPORARY
from trainconform.audit.record.usage_errors import raise_no_checkpoint, require_success
from trainconform.audit.record.workers import WorkerPool
from trainconform.audit.runs import CommandRun, Placement, RunSpec
from trainconform.audit.values.comparer import Comparer
from trainconform.audit.values.comparison import Comparison
from trainconform.faults.history import TEMPORARY, Kind
from trainconform.faults.state import is_under

_MAX_RUNS = 4
_MIN_TIMEOUT = 30.0
_TIMEOUT_FACTOR = 10


class Baseline:
    """Creating it runs the command twice, and raises `UsageError` if the command cannot be audited."""

    def __init__(self, plan: AuditPlan, pool: WorkerPool) -> None:
        self._pool = pool
        self.spec = RunSpec({}, plan.timeout or DEFAULT_TIMEOUT, Placement.TEMPORARY)
        """Every later run starts from a copy of this."""
        self.needs_one_filesystem = False
        self.first = self._run_and_place_folders()
        require_success(self.first, plan.globs)

        self.recordings = pool.run(dict.fromkeys(range(pool.size), self.spec), count_as=1)
        """One per worker: a checkpoint may contain its own path, so a worker restarts only from its own."""
        if pool.size > 1 and any(run.status != 0 for run in self.recordings):
            self.recordings = [self._run()]  # the command cannot run in parallel with itself
        self.recorded, self.history = self.recordings[0], self.recordings[0].history
        require_success(self.recorded, plan.globs)
        timeout = plan.timeout or max(_MIN_TIMEOUT, _TIMEOUT_FACTOR * self.recorded.seconds)
        self.spec = replace(self.spec, timeout=timeout, watch_mmap=self.history.uses_mmap)

        self.runs = [self.first, self.recorded]
        self.comparer = Comparer(plan.rtol, plan.ignore, plan.resume_args)
        self.between_runs = self.comparer.learn(self.first.for_comparison(), self.recorded.for_comparison())
        self.ignored: dict[str, None] = {}
        """The values that comparisons have ignored, for the current clause's note."""
        self.saves: list[Save] = []
        if self.recorded.pids and not self.history.blind_spots:
            self._set_layout(learn_layout(self.recorded, self.first) or raise_no_checkpoint(self.recorded))
            self.recordings[1:] = filter(self._matches_recorded, self.recordings[1:])

    def _run(self) -> CommandRun:
        return self._pool.run({0: self.spec})[0]

    def _run_and_place_folders(self) -> CommandRun:
        """Keep `{out}` and the temporary folder on different filesystems, if the command can work that way.

        On a cluster, checkpoints are not on the node's own disk, so a move from there is a non-atomic copy.
        """
        run = self._run()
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
            run = self._run()
        return run

    def _set_layout(self, layout: Layout) -> None:
        self.layout, self.saves = layout, find_saves(self.history, layout)
        self.saves_vary = len(layout.main_files(self.first.history)) != len(self.saves)
        """Whether the runs made different numbers of saves, as when a command saves on a timer."""
        self.resume_point = cache(ResumePointFinder(layout, self.saves, self.saves_vary).find)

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

    def run_again(self) -> None:
        self.runs.append(run := self._run())
        if run.status == 0:
            self.comparer.learn(self.recorded.for_comparison(), run.for_comparison())

    def compare(self, expected: CommandRun, actual: CommandRun) -> Comparison:
        """Compare the results of two runs."""
        files = expected.for_comparison(), actual.for_comparison()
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


def _moved_in(run: CommandRun) -> list[str]:
    """The paths outside the run's folder that were renamed into it."""
    renames = (each for each in run.history.operations if each.kind == Kind.RENAME and not each.error)
    return [each.source for each in renames if each.source.startswith(("/", TEMPORARY))]


def _is_in_system_temporary(path: str) -> bool:
    return any(is_under(path, str(each)) for each in SYSTEM_TEMPORARY) and not is_under(path, str(Path.cwd()))
