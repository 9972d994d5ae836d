"""Restarts a job on several ranks from many folder states.

A launch costs far more than a restart, so the states are first tried one after the other in one launch. Only
a restart that goes exactly right is accepted from there. Any other is repeated in new processes, so no
violation, and no excuse such as an exception or a warning, comes from processes that had trained before.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from trainconform.backend import Plan
from trainconform.backend.part import NoVerdict
from trainconform.clauses.parallel.rank_jobs import RankRuns, jobs_of, train
from trainconform.clauses.parallel.ranks import Ranks
from trainconform.faults.state import FolderState, restore
from trainconform.harness.launching import launch_ranks
from trainconform.harness.rank import Launch, RankContext, Task, meet
from trainconform.harness.verdict import Violation
from trainconform.scenarios.training.probe import RunEnd, RunOptions


@dataclass
class _Sharing:
    works: bool = True
    """False once a restart has gone wrong only because it shared its processes."""


def _sharing(ranks: Ranks) -> _Sharing:
    return ranks.shared(_Sharing, _Sharing)


def _restart(context: RankContext, plan: Plan, files: FolderState) -> RunEnd:
    if context.rank == 0:
        restore(files, Path(plan.directory))
    meet()
    return train(context, plan, (), "the restart", RunOptions(record_notices=True))


def restart_alone(ranks: Ranks, size: int, plan: Plan, files: FolderState, settle: float = 0.0) -> RankRuns:
    """In new processes. It may have failed."""
    (job,) = _launch(ranks, size, plan, [files], settle)
    return replace(job, output=ranks.client.last_output)


def _launch(
    ranks: Ranks, size: int, plan: Plan, states: Sequence[FolderState], settle: float
) -> list[RankRuns]:
    plan = replace(plan, resume=True)
    first, *others = (Task(_restart, (plan, files)) for files in states)
    launch = Launch(size, (first,), spare_tasks=tuple(others), settle=settle)
    result = ranks.launch_through(launch_ranks, launch)
    try:
        return jobs_of(ranks, plan, result)
    except NoVerdict:
        if not result.done:
            raise
        # Nothing asks of an adapter that it can train twice in a process.
        _sharing(ranks).works = False
        return jobs_of(ranks, plan, replace(result, failure=None))


def restarts(
    ranks: Ranks,
    size: int,
    plan: Plan,
    states: Sequence[FolderState],
    check: Callable[[int, RankRuns], object],
    settle: float = 0.0,
) -> Iterator[RankRuns]:
    """A restart from each state, in order. `check` gets its index, and raises unless it went right."""

    def is_right(index: int, job: RankRuns) -> bool:
        try:
            return job.failure is None and check(index, job) is None
        except Violation:
            return False

    index = 0
    while index < len(states):
        if not _sharing(ranks).works or index == len(states) - 1:
            yield restart_alone(ranks, size, plan, states[index], settle)
            index += 1
            continue
        for place, job in enumerate(_launch(ranks, size, plan, states[index:], settle)):
            if not (is_right(index, job) or (place == 0 and job.failure)):
                job = restart_alone(ranks, size, plan, states[index], settle)
                if place and is_right(index, job):
                    _sharing(ranks).works = False
            yield job
            index += 1
