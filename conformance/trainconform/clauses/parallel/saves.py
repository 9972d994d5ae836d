"""A save on several ranks that is killed, or whose write fails. `trainconform.faults` has the fault model."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, replace

from trainconform.backend import NotRun, Plan
from trainconform.backend.part import lacks
from trainconform.clause import Level, clause
from trainconform.clauses.parallel.baseline import Baseline
from trainconform.clauses.parallel.rank_jobs import RankRuns, call_trainer
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.clauses.parallel.recordings import RecordedSave, record_save
from trainconform.clauses.parallel.restarts import restart_alone, restarts
from trainconform.faults.history import Kind
from trainconform.faults.rank_faults import FullDiskOnRank, KilledRank, RankFault, SlowRank
from trainconform.faults.state import FolderState, key_of
from trainconform.harness.verdict import Violation, note, partial, sweep
from trainconform.scenarios.training.save_cases import EVERY, SaveCase

_MISSED = "some faults never fired, because a rank's file operations differ from run to run"


@dataclass(frozen=True)
class _Case:
    size: int
    save: SaveCase

    def __str__(self) -> str:
        return f"{self.size} ranks, {self.save}"

    def record(self, ranks: Ranks, fault: RankFault | None, further: int = 0) -> RecordedSave:
        """The job ends with that save, or so many steps `further`."""
        baseline, save = Baseline.of(ranks, self.size), self.save
        plan = replace(self.plan(ranks), steps=save.step + further)
        recorded = record_save(ranks, self.size, plan, save.step, fault)
        baseline.require_repeated_by(recorded.job)
        return recorded

    def plan(self, ranks: Ranks) -> Plan:
        plan = Baseline.of(ranks, self.size).plan
        return replace(plan, keep=self.save.keep, background=self.save.background)


@dataclass(frozen=True)
class _Point:
    """A folder that a fault left."""

    label: str
    files: FolderState
    recorded: RecordedSave
    is_finished: bool = False
    """The job had ended well, so the save must be there."""
    progress: Hashable = None
    """If the ranks did only what they do in any save: how far each had got."""


def _supported(ranks: Ranks, *cases: _Case) -> Iterator[_Case]:
    for case in cases:
        if reason := case.save.background and call_trainer(ranks, lacks, case.plan(ranks)):
            note(f"left out: {reason}")
        else:
            yield case


def _expect_no_lost_work(ranks: Ranks, case: _Case, point: _Point, restart: RankRuns) -> None:
    baseline, save = Baseline.of(ranks, case.size), case.save
    last = point.recorded.job.runs[0].plan.steps
    steps = sorted({save.step, last} if point.is_finished else {save.previous, save.step, last})
    began = [update.done for update in restart.runs[0].updates[:1]]
    if save.background and not point.is_finished and began and began[0] < save.previous:
        # The background save before this one may itself have been under way.
        earlier = restart_alone(ranks, case.size, case.plan(ranks), point.recorded.before).runs[0].updates
        steps += range(earlier[0].done, save.previous, EVERY) if earlier else ()
    ends = [baseline.save(last, point.recorded.history.end)] if last % EVERY else []
    baseline.expect_resumed_from(restart, *steps, saves=ends)


def _restarts(ranks: Ranks, case: _Case, points: list[_Point]) -> Iterator[tuple[_Point, RankRuns]]:
    def check(index: int, restart: RankRuns) -> None:
        _expect_no_lost_work(ranks, case, points[index], restart)

    states = [each.files for each in points]
    return zip(points, restarts(ranks, case.size, case.plan(ranks), states, check), strict=True)


@clause(
    "parallel.kill-during-save",
    Level.CORE,
    source="PyTorch, torch.distributed.checkpoint; Orbax, its docs on atomicity",
    cost="A preempted job stays down until someone repairs its folder, or silently loses work.",
    cure="Write the shards to a new folder, wait for all ranks, and let one rank commit with a rename.",
)
def kill_during_save(ranks: Ranks) -> None:
    """If all ranks or one are killed at any point in a save, the job restarts without manual repair, from the
    last completed save or a later one.

    A save at the checkpoint limit on 2 and 3 ranks; and on 2, the first save and a background save. Each rank
    in turn is held before its file operations until the others are idle, and all are killed after each
    operation and in the middle of each file. Then the first or the last rank alone gets SIGKILL, and the
    others go on until they fail or wait. The restart must hold one whole save, and get past its next.
    """
    save = SaveCase(6, keep=2)
    cases = [_Case(2, save), _Case(3, save), _Case(2, replace(save, step=2))]
    cases.append(_Case(2, replace(save, background=True)))
    with sweep("kill points") as point:
        for case in _supported(ranks, *cases):
            points = _distinct(_kill_points(ranks, case, thorough=case == cases[0]))
            for each, restart in _restarts(ranks, case, list(points)):
                with point(f"{case}, {each.label}; a restart"):
                    _expect_no_lost_work(ranks, case, each, restart)


def _distinct(points: Iterable[_Point]) -> Iterator[_Point]:
    seen: set[Hashable] = set()
    for each in points:
        keys = {(key_of(each.files), each.is_finished), each.progress} - {None}
        if seen.isdisjoint(keys):
            yield each
        seen |= keys


def _kill_points(ranks: Ranks, case: _Case, thorough: bool) -> Iterator[_Point]:
    further = int(case.save.background)
    plain = case.record(ranks, SlowRank(0), further)
    for rank in range(case.size):
        # Holding a rank that writes nothing would change nothing.
        if rank == 0 or plain.operations_of(rank):
            slow = case.record(ranks, SlowRank(rank), further) if rank else plain
            if slow.has_failed:
                raise NotRun(f"the job fails if rank {rank} is slow; see parallel.one-snapshot-per-step")
            for state in slow.crash_states():
                label = f"rank {rank} is slow, and all are killed {state.point}"
                yield _Point(label, state.files, slow, progress=state.progress)
            yield _Point(f"rank {rank} is slow, and the job ends", slow.history.end, slow, is_finished=True)
    for rank in (0, case.size - 1) if case.save.previous else ():
        for count in _operations_to_survive(plain, rank, thorough):
            yield from _after_killing_one(case.record(ranks, KilledRank(rank, count), further), rank)


def _operations_to_survive(plain: RecordedSave, rank: int, thorough: bool) -> list[int]:
    """As far as its first write. If `thorough`, also none, all before its first rename, and all."""
    kinds = [each.kind for each in plain.operations_of(rank) if KilledRank.counted(each)]
    counts = {kinds.index(Kind.WRITE) + 1 if Kind.WRITE in kinds else 0}
    if thorough:
        counts |= {0, kinds.index(Kind.RENAME) if Kind.RENAME in kinds else 0, len(kinds)}
    return sorted(counts)


def _after_killing_one(recorded: RecordedSave, rank: int) -> Iterator[_Point]:
    if not recorded.struck:
        partial(_MISSED)
        return
    operations = enumerate(recorded.history.operations)
    death = max([recorded.mark, *(index for index, each in operations if each.rank == rank)])
    for place, state in enumerate(recorded.crash_states(death)):
        if place:
            yield _Point(f"{recorded.struck}, and the others {state.point}", state.files, recorded)
        else:
            yield _Point(recorded.struck, state.files, recorded, progress=state.progress)


@clause(
    "parallel.write-error",
    Level.CORE,
    source="PyTorch, CheckpointException of torch.distributed.checkpoint",
    cost="The job commits a checkpoint that lacks a shard, deletes the last whole one, and trains on.",
    cure="Gather every rank's result before the commit, and raise on all ranks if any has failed.",
)
def write_error(ranks: Ranks) -> None:
    """If one rank's write fails, the job fails, and a restart resumes from the last good checkpoint.

    With a limit of 1, the disk fills in the middle of each file that a rank writes, on that rank alone: each
    rank of 2, and the last of 3; and in a background save on 2, in each rank's first file. Unless the
    checkpoint is complete anyway, the job must not end as a success. It is enough that one rank raises, if
    the others then commit nothing.
    """
    save = SaveCase(4, keep=1)
    cases = [_Case(2, save), _Case(3, save), _Case(2, replace(save, background=True))]
    with sweep("failure points") as point:
        for case in _supported(ranks, *cases):
            points = list(_failed_writes(ranks, case))
            if case == cases[0] and not points:
                raise NotRun("the fault never fired: no write to the folder or to TMPDIR could be failed")
            for each, restart in _restarts(ranks, case, points):
                with point(f"{case}, {each.label}; a restart"):
                    try:
                        _expect_no_lost_work(ranks, case, each, restart)
                    except Violation as wrong:
                        if not each.is_finished:
                            raise
                        actual = f"it ended well, and the checkpoint is not whole ({wrong.actual})"
                        raise Violation("the job's end", "a failure", actual) from None


def _failed_writes(ranks: Ranks, case: _Case) -> Iterator[_Point]:
    plain = case.record(ranks, None)
    for rank in range(0 if case.size == 2 else case.size - 1, case.size):
        writes = [each for each in plain.operations_of(rank) if each.kind == Kind.WRITE and each.span]
        files = list(dict.fromkeys(each.file for each in writes))
        for place, file in enumerate(files[:1] if case.save.background else files):
            spans = [each.span for each in writes if each.file == file and each.span]
            middle = (min(start for start, _ in spans) + max(stop for _, stop in spans)) // 2
            failed = case.record(ranks, FullDiskOnRank(rank, place, middle))
            if failed.struck:
                yield _Point(failed.struck, failed.history.end, failed, is_finished=not failed.has_failed)
            else:
                partial(_MISSED)
