"""Records one save of a job on several ranks, and derives the folder states that a kill can leave."""

import os
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from trainconform.backend import NotRun, Plan, Unsupported
from trainconform.clauses.parallel.rank_jobs import RankRuns, jobs_of, train
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.faults import kills, shards, state
from trainconform.faults.history import History, Kind, Operation
from trainconform.faults.idle import wait_until_idle
from trainconform.faults.kills import KillPoint
from trainconform.faults.rank_faults import RankFault
from trainconform.faults.recorders.attached_ranks import RankHistory, RankRecording, RecorderLink
from trainconform.faults.state import FolderState
from trainconform.faults.versions import versions_of
from trainconform.harness import child
from trainconform.harness.launching import launch_ranks
from trainconform.harness.loading import BackendInfo, Target
from trainconform.harness.rank import Launch, Task, meet
from trainconform.harness.rank_monitor import LaunchResult
from trainconform.scenarios.training.probe import RunOptions
from trainconform.scenarios.training.save_cases import require_all_writes_seen, require_strace
from trainconform.scenarios.training.step_faults import StepFault

_SETTLE_SECONDS = 0.5
_ONE_SNAPSHOT = "parallel.one-snapshot-per-step"


@dataclass
class _RecordRanks(StepFault):
    """Starts the recording at this step, and arms the recorder's fault at a later one or the same."""

    armed_at: int

    def prepare(self, plan: Plan) -> None:
        self._link, self._folder = RecorderLink(), Path(plan.directory)

    def begin(self) -> None:
        if (pids := meet())[0] == os.getpid():
            self._link.begin(pids)
        meet()
        self.next_step(self.at)

    def next_step(self, done: int) -> None:
        if done == self.armed_at:
            if (pids := meet())[0] == os.getpid():
                if done > self.at:
                    # So that the fault does not hit what is left of an earlier background save.
                    wait_until_idle(pids, self._folder)
                self._link.arm()
            meet()


def _launch_recorded(
    start: child.Start, launch: Launch, target: Target, info: BackendInfo, root: Path, fault: RankFault | None
) -> tuple[LaunchResult, RankHistory | None]:
    recording = RankRecording(root, fault)
    result = launch_ranks(start, launch, target, info)
    return result, recording.end(all_exited=result.status == 0)


@dataclass(frozen=True)
class RankCrashState:
    point: str
    """Where the kill landed, such as "after `delete step-2` on rank 0"."""
    files: FolderState
    progress: Hashable
    """How far each rank had got. Unlike the files, it is the same in two runs whose names are random."""


@dataclass(frozen=True)
class RecordedSave:
    job: RankRuns
    has_failed: bool
    """A rank raised, hung or died, or the job's exit status is not 0."""
    history: History
    mark: int
    """The last operation before the save."""
    struck: str

    @property
    def before(self) -> FolderState:
        return self.history.state_after(self.mark)

    @property
    def writers(self) -> dict[str, int]:
        return shards.writers(self.history, self.mark + 1, len(self.history.operations) - 1)

    def operations_of(self, rank: int) -> list[Operation]:
        return [each for each in self.history.operations[self.mark + 1 :] if each.rank == rank]

    def crash_states(self, first: int | None = None) -> Iterator[RankCrashState]:
        """From the save's start, or from that operation on. A file's writes give its middle and its end."""
        history = self.history
        first, last = self.mark if first is None else first, len(history.operations) - 1
        versions = [each for each in versions_of(history) if each.writes and each.writes[-1] > first]
        skipped = {index for each in versions for index in each.writes[:-1]}
        skipped = {index for index in skipped if history.operations[index].kind == Kind.WRITE}
        points = [
            each for each in kills.after_each_change(history, first + 1, last) if each.index not in skipped
        ]
        middles = [kills.inside_writes(history, each).get("middle") for each in versions]
        points += [each for each in middles if each and each.index > first]
        for point in kills.in_order([KillPoint(first), *points]):
            where = "before the save" if point.index == self.mark else point.where_in(history)
            rank = history.operations[point.index].rank if point.index > self.mark else None
            where += "" if rank is None else f" on rank {rank}"
            done = history.operations[self.mark + 1 : point.index + 1]
            counts = Counter((each.rank, each.kind) for each in done)
            progress = frozenset(counts.items()), point.cut and rank
            yield RankCrashState(where, point.state_in(history), progress)


def require_sharded(save: RecordedSave) -> None:
    operations = save.history.operations[save.mark + 1 :]
    if len({each.rank for each in operations if each.brings_content}) < 2:
        raise Unsupported(
            "in this set-up one rank writes the whole checkpoint, so it has no shards", lacking_in="neither"
        )


def attempt_save(
    ranks: Ranks, size: int, plan: Plan, step: int, fault: RankFault | None, start: FolderState
) -> tuple[RankRuns, RecordedSave | None]:
    """Runs the plan in a folder that holds `start`. There is no recording if it never reached that save."""
    require_strace()
    folder = Path(plan.directory)
    state.remove(folder)
    if start:
        state.restore(start, folder)
    # A background writer that is at work cannot be attached to without missing a call.
    options = RunOptions(_RecordRanks(0 if plan.background else step - 1, armed_at=step - 1))
    launch = Launch(size, (Task(train, (plan, (), "the run", options)),), settle=_SETTLE_SECONDS)
    result, recorded = ranks.launch_through(_launch_recorded, launch, folder, fault)
    if recorded and recorded.struck and result.failure:
        # The fault may have hit a background writer just after `train` returned.
        result.failure.stage = replace(result.failure.stage, operation="the run")
    (job,) = jobs_of(ranks, plan, result)
    if recorded is None:
        return job, None
    require_all_writes_seen(recorded.history)
    has_failed = job.failure is not None or result.status != 0
    return job, RecordedSave(job, has_failed, recorded.history, recorded.mark, recorded.struck)


def record_save(ranks: Ranks, size: int, plan: Plan, step: int, fault: RankFault | None) -> RecordedSave:
    """Runs a new job, which may fail once the fault has hit."""
    job, save = attempt_save(ranks, size, plan, step, fault, {})
    if job.failure and not (save and save.struck):
        raise NotRun(f"a job fails even without a fault ({job.failure.actual}); see {_ONE_SNAPSHOT}")
    if save is None or not (save.struck or save.writers):
        raise NotRun(f"no file changed in the save at step {step}; see {_ONE_SNAPSHOT}")
    return save
