"""Restarts that could join the shards of different saves."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from trainconform.backend import Plan
from trainconform.clause import Level, clause
from trainconform.clauses.parallel.baseline import Baseline, Save
from trainconform.clauses.parallel.rank_jobs import RankRuns
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.clauses.parallel.recordings import (
    RankCrashState,
    RecordedSave,
    attempt_save,
    record_save,
    require_sharded,
)
from trainconform.clauses.parallel.restarts import restarts
from trainconform.faults.rank_faults import SlowRank
from trainconform.faults.state import FolderState
from trainconform.harness.verdict import note, sweep
from trainconform.scenarios.training.save_cases import EVERY

_SIZE = 2
_OTHER_DATA = 2


@clause(
    "parallel.no-mixed-steps",
    Level.CORE,
    source="PyTorch, FileSystemWriter(overwrite=True) of torch.distributed.checkpoint",
    cost="The job silently trains on from a model that is half one step's and half another's.",
    cure="Give each save a folder of its own, with an id that its manifest and each of its shards carry.",
)
def no_mixed_steps(ranks: Ranks) -> None:
    """No restart joins shards of different saves, even where a save reuses a folder.

    On 2 ranks, each in turn the slow one, all are killed at each point of three saves: an ordinary one; one
    that repeats a killed save's step, with other data; and one by a new job with other data, in a folder that
    already holds that step. A restart may fail, or lose work. If it trains, all ranks must begin with one
    save's weights, and take the same steps as from that save intact.
    """
    baseline = Baseline.of(ranks, _SIZE)
    with sweep("kill points") as point:
        for label, restart, saves in _restarts_after_kills(baseline):
            with point(f"{_SIZE} ranks; {label}; a restart"):
                if all(run.updates for run in restart.runs):
                    baseline.expect_one_save(restart, saves)


_Restarts = Iterator[tuple[str, RankRuns, list[Save]]]


def _restarts_after_kills(baseline: Baseline) -> _Restarts:
    ranks, plan = baseline.ranks, baseline.plan
    leftovers, tried = {}, set[Hashable]()
    for slow in range(_SIZE):
        save = record_save(ranks, _SIZE, replace(plan, steps=4), 4, SlowRank(slow))
        require_sharded(save)
        baseline.require_repeated_by(save.job)
        for state, restart in _sweep(baseline, save, plan, baseline.saves, tried):
            yield f"in the save at step 4, rank {slow} is slow; killed {state.point}", restart, baseline.saves
        leftovers[slow] = _before_its_first_file(save, slow)
    other = replace(plan, data_seed=_OTHER_DATA)
    # The rank whose shard is left over from the killed save is now the slow one.
    for slow, files in leftovers.items():
        label = "a killed save of step 4 is made again with other data"
        yield from _saving_over(baseline, label, replace(other, resume=True), 4, files, 1 - slow)
    for slow in range(_SIZE):
        label = "a new job with other data saves step 2 where an earlier job has"
        yield from _saving_over(baseline, label, other, 2, baseline.saves[1].files, slow)


def _before_its_first_file(save: RecordedSave, rank: int) -> FolderState:
    operations = enumerate(save.history.operations)
    own = ((at, each) for at, each in operations if at > save.mark and each.rank == rank)
    first = next(at for at, each in own if each.node is not None or each.brings_content)
    return save.history.state_after(first - 1)


def _saving_over(
    baseline: Baseline, label: str, plan: Plan, step: int, files: FolderState, slow: int
) -> _Restarts:
    job, save = attempt_save(baseline.ranks, _SIZE, replace(plan, steps=step), step, SlowRank(slow), files)
    if save is None or job.failure or not save.writers:
        note(f"not tried, since the job fails or makes no such save: {label}, and rank {slow} is slow")
        return
    saves = list(baseline.saves)
    for each in range(job.runs[0].updates[0].done + EVERY, step + 1, EVERY):
        weights, left = job.runs[0].weights_at(each) or {}, save.history.end if each == step else save.before
        saves.append(Save(f"the second job's step {each}", each, weights, left))
    for state, restart in _sweep(baseline, save, plan, saves, {next(save.crash_states()).progress}):
        yield f"{label}, and rank {slow} is slow; killed {state.point}", restart, saves


def _sweep(
    baseline: Baseline, save: RecordedSave, plan: Plan, saves: Sequence[Save], tried: set[Hashable]
) -> Iterator[tuple[RankCrashState, RankRuns]]:
    states = [each for each in save.crash_states() if each.progress not in tried]
    tried |= {each.progress for each in states}
    files = [each.files for each in states]
    jobs = restarts(baseline.ranks, _SIZE, plan, files, lambda _, job: baseline.expect_one_save(job, saves))
    return zip(states, jobs, strict=True)
