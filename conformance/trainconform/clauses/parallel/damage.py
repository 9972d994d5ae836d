"""Restarts on several ranks from a checkpoint of which one file was damaged after it was saved."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainconform.backend import Net, NotRun, Plan
from trainconform.backend.part import check_supported
from trainconform.clause import Level, clause
from trainconform.clauses.parallel.baseline import (
    Save,
    as_later_steps,
    expect_begins_at,
    expect_finished,
    save_that_began,
)
from trainconform.clauses.parallel.rank_jobs import (
    RankRuns,
    call_trainer,
    expect_each_rank_resumed,
    on_rank,
    with_supported,
)
from trainconform.clauses.parallel.ranks import SIZES, Ranks
from trainconform.clauses.parallel.recordings import (
    RecordedSave,
    record_save,
    require_sharded,
)
from trainconform.clauses.parallel.restarts import restart_alone, restarts
from trainconform.faults import shards
from trainconform.faults.state import FolderState
from trainconform.harness.expect import expect
from trainconform.harness.notices import news
from trainconform.harness.verdict import Violation, as_control, has_gone_on, sweep
from trainconform.scenarios.training.runs import Run
from trainconform.scenarios.training.trajectory import expect_same_trajectory, requiring_repeatable

_PREVIOUS, _NEWEST, _END = 2, 4, 6
# Wide enough for tensor data to be most of what changes in a file.
_PLAN = Plan(steps=_NEWEST, net=Net(sizes=(4, 256, 3)), batch_size=2, save_every=2, keep=3)


@dataclass
class _Checkpoint:
    """A finished job's folder, with a restart from each of its two saves."""

    ranks: Ranks
    size: int
    plan: Plan
    save: RecordedSave
    undamaged: dict[int, RankRuns]
    seconds: float
    """How long such a restart takes."""

    @classmethod
    def of(cls, ranks: Ranks, size: int, plan: Plan) -> "_Checkpoint":
        # Each save is at the end of an epoch, where most frameworks resume best.
        plan = replace(plan, samples=4 * size, directory=str(ranks.client.new_folder() / "run"))
        save = record_save(ranks, size, plan, _NEWEST, None)
        require_sharded(save)
        checkpoint, began = cls(ranks, size, replace(plan, steps=_END), save, {}, 0.0), time.monotonic()
        checkpoint.control(_NEWEST)
        checkpoint.seconds = time.monotonic() - began
        return checkpoint

    def control(self, step: int) -> RankRuns:
        if step not in self.undamaged:
            self.undamaged[step] = self._restart_undamaged(step)
        return self.undamaged[step]

    def _restart_undamaged(self, step: int) -> RankRuns:
        files = self.save.history.end if step == _NEWEST else self.save.before
        with (
            self.ranks.control_afterwards(),
            as_control("an undamaged restart fails", "parallel.resume-per-rank"),
        ):
            restart = restart_alone(self.ranks, self.size, self.plan, files)
            expect_finished(restart)
            expect_each_rank_resumed(restart, self.save.job, step)
        return restart

    def damages(self) -> Iterator[tuple[str, FolderState]]:
        intact = self.save.history.end
        bias = self.control(_NEWEST).runs[0].updates[0].weights["b0"].tobytes()
        writers = shards.without_indexes(self.save.writers, intact, bias)
        if self.size > SIZES[0]:
            name = max(writers, key=lambda name: (writers[name], intact[name].size))
            writers = {name: writers[name]}
        # By rank, since the order in which they wrote is a race.
        for rank, name in sorted((rank, name) for name, rank in writers.items()):
            for how, files in shards.damaged(intact, name, self.save.before):
                yield f"rank {rank}'s {name} {how}", files

    def expect_exact(self, restart: RankRuns) -> int:
        """It repeats an undamaged restart from either save, bit for bit. Returns that save's step."""
        steps, run = (_PREVIOUS, _NEWEST), self.save.job.runs[0]
        expect_begins_at(restart, *steps)
        saves = [Save(f"step {step}", step, run.weights_at(step) or {}, {}) for step in steps]
        step = save_that_began(restart, saves).step
        try:
            _expect_same(restart, self.control(step))
        except Violation as wrong:
            raise as_later_steps(wrong, f"step {step}") from None
        return step

    def is_noticed(self, restart: RankRuns) -> bool:
        """False if the damage has no effect."""
        _expect_ranks_alike(restart)
        if restart.failure and not any(run.updates for run in restart.runs):
            return True
        if restart.failure is None and news(_told_by(restart), _told_by(self.control(_NEWEST))):
            return True
        try:
            expect_finished(restart)
            return self.expect_exact(restart) == _PREVIOUS
        except Violation:
            self.ranks.shared(("repeatable", self.plan), self._require_repeatable)
            raise

    def _require_repeatable(self) -> None:
        with requiring_repeatable():
            _expect_same(self._restart_undamaged(_NEWEST), self.control(_NEWEST))


def _expect_same(restart: RankRuns, expected: RankRuns) -> None:
    for rank, (run, control) in enumerate(zip(restart.runs, expected.runs, strict=True)):
        with on_rank(rank):
            expect_same_trajectory(run, control)


def _told_by(job: RankRuns) -> str:
    return "\n".join([job.output, *(run.end.warnings for run in job.runs)])


def _expect_ranks_alike(restart: RankRuns) -> None:
    """A rank that waits for one that raised has not gone on. If none raised, the wait is a hang."""

    def action(run: Run) -> str:
        if run.updates:
            return f"resumes from step {run.updates[0].done}"
        return f"raises {run.end.raised}" if run.end.raised else "does not train"

    begins = {run.updates[0].done if run.updates else None for run in restart.runs}
    actual = "; ".join(f"rank {rank} {action(run)}" for rank, run in enumerate(restart.runs))
    expect(len(begins) == 1, "what the ranks do", "the same on all", actual)
    if not any(run.end.raised for run in restart.runs):
        expect_finished(restart)


@clause(
    "parallel.damaged-shard",
    Level.STRICT,
    source="DeepSpeed, load_checkpoint; PyTorch, torch.distributed.checkpoint.load",
    cost="Training silently continues from a corrupt shard, or one rank stops while the others go on.",
    cure="List each shard's checksum in the manifest. Verify on every rank, and agree on the result.",
)
def damaged_shard(ranks: Ranks) -> None:
    """A truncated, corrupt, missing or stale shard is noticed, and all ranks act alike.

    Each shard of a save on 2 ranks, and the last rank's on 3, is cut in half, removed, swapped for that of
    the save before, and has a bit flipped. All ranks may raise, warn, or resume from the previous checkpoint.
    Otherwise two more steps must match an undamaged restart, since some damage shows only after a step. The
    job uses shuffling and dropout if supported.
    """
    call_trainer(ranks, check_supported, replace(_PLAN, resume=True))
    plan = with_supported(ranks, _PLAN, shuffle=True, dropout=0.5)
    flips_noticed = 0
    with sweep("damaged files") as point:
        for size in SIZES:
            checkpoint = _Checkpoint.of(ranks, size, plan)
            for label, restart in _restarts_from_damage(checkpoint):
                with point(f"{size} ranks, saves of steps {_PREVIOUS} and {_NEWEST}; {label}; a restart"):
                    flips_noticed += checkpoint.is_noticed(restart) and label.endswith("flipped")
    if not (flips_noticed or has_gone_on()):
        raise NotRun("no flipped bit affected data that a restart reads")


def _restarts_from_damage(checkpoint: _Checkpoint) -> Iterator[tuple[str, RankRuns]]:
    def check(_: int, restart: RankRuns) -> None:
        checkpoint.expect_exact(restart)

    labels, states = zip(*checkpoint.damages(), strict=True)
    jobs = restarts(checkpoint.ranks, checkpoint.size, checkpoint.plan, states, check, checkpoint.seconds)
    return zip(labels, jobs, strict=True)
