"""Data parallelism and sharding, step by step."""

from collections.abc import Iterator
from dataclasses import replace

from trainconform.backend import Group, ParallelPart, ReplicaPlan
from trainconform.backend.part import check_supported, lacks
from trainconform.clause import Level, clause
from trainconform.clauses.parallel.one_process import Trajectory, expect_close_trajectories, one_process
from trainconform.clauses.parallel.ranks import SIZES, Ranks
from trainconform.clauses.parallel.replicas import SAVED_AFTER, UNEVEN, Refusal, Trial, try_minimize
from trainconform.harness.expect import expect, expect_same_bits, require
from trainconform.harness.rank import Task
from trainconform.harness.verdict import as_control, note, scenario

_SGD = ReplicaPlan(net=UNEVEN)
_ADAM = replace(_SGD, optimizer="adam", learning_rate=0.01)
_GROUPS = (Group(("w0", "b1", "w2"), weight_decay=0.1), Group(("b0", "w1", "b2"), rate_factor=0.25))

OWN_WEIGHTS = Trial("each with other first weights", _SGD, range(0), own_weights=True)
REPLICATED = (
    Trial("SGD", _SGD),
    Trial("SGD with two parameter groups", replace(_SGD, groups=_GROUPS)),
    Trial("SGD, clipped by the global norm", replace(_SGD, clip_norm=0.25)),
    Trial("SGD, 3 batches to an update", replace(_SGD, accumulate=3)),
    Trial("Adam", _ADAM),
)
UNUSED = Trial("a layer used by all, the first, the last, none, all", replace(_SGD, unused=True), range(5))
_MINIMIZE = Task(try_minimize)


def _sharded(trial: Trial) -> Trial:
    return replace(trial, label=f"sharded, {trial.label}", plan=replace(trial.plan, sharded=True))


def _saving(ranks: Ranks, size: int) -> Trial:
    folder = ranks.client.scratch / f"saved-by-{size}"
    return _sharded(Trial(f"Adam, saved after {SAVED_AFTER} steps", _ADAM, range(6), save_to=folder))


def _loading(ranks: Ranks, saved_by: int) -> Trial:
    label = f"new processes load what {saved_by} ranks saved after {SAVED_AFTER} steps of Adam"
    plan = replace(_ADAM, net=replace(UNEVEN, seed=9))
    return _sharded(Trial(label, plan, range(SAVED_AFTER, 6), load_from=_saving(ranks, saved_by).save_to))


def _declared(part: ParallelPart) -> tuple[str, dict[ReplicaPlan, str]]:
    plans = [trial.plan for trial in (*REPLICATED, UNUSED)]
    plans += [replace(plan, sharded=True) for plan in plans]
    return part.sharding, {plan: lacks(part, plan) for plan in plans}


def _lacks(ranks: Ranks, trial: Trial) -> str:
    return ranks.shared(_declared, lambda: ranks.call(_declared))[1][trial.plan]


def _supported_trials(ranks: Ranks) -> Iterator[Trial]:
    for trial in REPLICATED:
        if reason := _lacks(ranks, trial):
            note(f"left out: {reason}")
        else:
            yield trial


def _require(ranks: Ranks, trial: Trial) -> None:
    """Raises `Unsupported`, without a launch, if the adapter lacks a feature."""
    if _lacks(ranks, trial):
        ranks.call(check_supported, trial.plan)


def _require_sharding(ranks: Ranks) -> None:
    _require(ranks, _sharded(REPLICATED[0]))
    sharding = ranks.shared(_declared, lambda: ranks.call(_declared))[0]
    require(sharding and isinstance(sharding, str), "a part that supports `sharded` must set `sharding`")
    note(f"sharded as {sharding}")


def _extra_tasks(ranks: Ranks, size: int) -> list[Task]:
    """The other clauses' tasks, to run in the first launch. Those that may end the launch come last."""
    trials = [OWN_WEIGHTS, *REPLICATED, *map(_sharded, REPLICATED), _saving(ranks, size)]
    tasks = [trial.task for trial in trials if not _lacks(ranks, trial)]
    if ranks.client.info.paddle_conventions and not _lacks(ranks, trials[-1]):
        tasks.append(_MINIMIZE)
    return tasks if _lacks(ranks, UNUSED) else [*tasks, UNUSED.task]


def _trajectories(ranks: Ranks, size: int, trial: Trial) -> list[Trajectory]:
    return ranks.values(size, trial.task, _extra_tasks(ranks, size))


def _expect_as_one_process(ranks: Ranks, size: int, trial: Trial) -> None:
    expected = one_process(trial.plan, trial.steps, size)
    with scenario(trial.describe(size)):
        expect_close_trajectories(_trajectories(ranks, size, trial), expected, trial.plan.optimizer)


def _expect_loaded(ranks: Ranks, saved_by: int, size: int) -> None:
    savers = {each: _trajectories(ranks, each, _saving(ranks, each))[0].after(SAVED_AFTER) for each in SIZES}
    trial, expected = _loading(ranks, saved_by), savers[saved_by]
    trajectories = ranks.values(size, trial.task, [_loading(ranks, each).task for each in SIZES])
    with scenario(trial.describe(size)):
        for rank, trajectory in enumerate(trajectories):
            expect_same_bits(
                trajectory.weights[0], expected.weights[0], f"rank {rank}, weights after the load"
            )
        expect_close_trajectories(trajectories, expected, "adam", SAVED_AFTER + 1)


@clause(
    "parallel.ranks-start-equal",
    Level.CORE,
    source="PyTorch, DistributedDataParallel's docs; Paddle, DataParallel",
    cost="Each rank trains a different model, with gradients that fit none of them.",
    cure="Broadcast rank 0's parameters when the model is wrapped.",
)
def ranks_start_equal(ranks: Ranks) -> None:
    """Wrapping a model gives every rank the same weights.

    On 2 and 3 ranks, each of which starts from different weights.
    """
    for size in SIZES:
        first, *others = _trajectories(ranks, size, OWN_WEIGHTS)
        with scenario(OWN_WEIGHTS.describe(size)):
            for rank, trajectory in enumerate(others, 1):
                expect_same_bits(
                    trajectory.weights[0], first.weights[0], f"rank {rank}'s weights, against rank 0's"
                )


@clause(
    "parallel.equals-one-process",
    Level.CORE,
    source="Paddle, test_dp_stage2; PyTorch, DistributedDataParallel's docs",
    cost="The world size changes the effective learning rate, or some samples are ignored.",
    cure="Average all accumulated gradients over the ranks, and clip only after that.",
)
def equals_one_process(ranks: Ranks) -> None:
    """Every rank's gradients and updates match those of a single process on the global batch.

    Three steps on 2 and 3 ranks, with 61 weights and an evenly split batch: SGD; SGD with parameter groups,
    clipping and accumulation where supported; and Adam. Expected values are computed in float64. The
    tolerance for gradients is 1e-5 of the largest. For weights it is 1e-6 of the largest, plus 1e-5 of the
    largest total change (1e-3 with Adam).
    """
    for size in SIZES:
        for trial in _supported_trials(ranks):
            _expect_as_one_process(ranks, size, trial)


@clause(
    "parallel.unused-parameters",
    Level.CORE,
    source="PyTorch, DistributedDataParallel's find_unused_parameters",
    cost="A model with branches hangs, or its rarely used layers get the wrong gradient.",
    cure="Have every rank join every all-reduce, with zeros for unused parameters, and divide by the world "
    "size.",
)
def unused_parameters(ranks: Ranks) -> None:
    """Parameters that some ranks do not use train as in a single process, or a rank raises. No rank hangs.

    Five SGD steps on 2 and 3 ranks. A layer is used by all ranks, then by the first, the last, none, and all.
    """
    _require(ranks, UNUSED)
    for size in SIZES:
        with as_control("even simple steps differ from one process's", see="parallel.equals-one-process"):
            _expect_as_one_process(ranks, size, REPLICATED[0])
        try:
            _expect_as_one_process(ranks, size, UNUSED)
        except Refusal as refusal:
            note(f"on {size} ranks it refuses: {refusal.actual}")


@clause(
    "parallel.sharded-equals-replicated",
    Level.CORE,
    source="Paddle, test_dp_stage2",
    cost="Turning sharding on to save memory changes what the model learns.",
    cure="Give each shard its group's options, sum the norm over all shards, and reduce every batch.",
)
def sharded_equals_replicated(ranks: Ranks) -> None:
    """A sharded optimizer makes the same updates as plain data parallelism.

    Uses the steps and tolerances of parallel.equals-one-process. The 61 weights do not divide evenly by 2 or
    3, and one parameter has a single element. The report names the sharding stage.
    """
    _require_sharding(ranks)
    for size in SIZES:
        for trial in _supported_trials(ranks):
            with as_control("unsharded steps differ from one process's", see="parallel.equals-one-process"):
                _expect_as_one_process(ranks, size, trial)
            expected = _trajectories(ranks, size, trial)[0]
            with scenario(_sharded(trial).describe(size)):
                expect_close_trajectories(
                    _trajectories(ranks, size, _sharded(trial)), expected, trial.plan.optimizer
                )


@clause(
    "parallel.sharded-round-trip",
    Level.CORE,
    source="Paddle, test_dp_stage2",
    cost="A resumed job silently resets most of its optimizer moments.",
    cure="Save every rank's shard of the optimizer state, and restore each to its own rank.",
)
def sharded_round_trip(ranks: Ranks) -> None:
    """A sharded model and optimizer can be saved and loaded by new processes, and training continues
    unchanged.

    On 2 and 3 ranks, after three Adam steps. The weights must be bit-identical. The next three steps, which
    depend on the moments, must match the original job's within the tolerances of parallel.equals-one-process.
    """
    _require_sharding(ranks)
    for size in SIZES:
        _expect_loaded(ranks, size, size)


@clause(
    "parallel.reshard",
    Level.STRICT,
    source="PyTorch, the resharding of torch.distributed.checkpoint",
    cost="A job restarted on a different number of machines cannot resume, or loses its moments.",
    cure="Save full tensors, or each shard with its offset.",
)
def reshard(ranks: Ranks) -> None:
    """State saved with one world size loads with another, with the same weights and moments.

    From 2 ranks to 3 and from 3 to 2, on the same global batches, checked as in parallel.sharded-round-trip.
    """
    _require_sharding(ranks)
    with as_control("a load on the same ranks fails", see="parallel.sharded-round-trip"):
        for size in SIZES:
            _expect_loaded(ranks, size, size)
    with as_control("the number of ranks changes the steps", see="parallel.sharded-equals-replicated"):
        for size in SIZES:
            _expect_as_one_process(ranks, size, _saving(ranks, size))
    for saved_by, size in (SIZES, SIZES[::-1]):
        _expect_loaded(ranks, saved_by, size)


@clause(
    "parallel.minimize-refused",
    Level.PADDLE,
    source="Paddle, GroupShardedOptimizerStage2.minimize",
    cost="The inner optimizer steps on one rank's shard of the gradients, and the ranks diverge.",
    cure="Raise from minimize(), and name step() in the message.",
)
def minimize_refused(ranks: Ranks) -> None:
    """A sharded optimizer's `minimize()` raises an error that points to `step()`.

    Checked on every rank, with 2 and with 3 ranks.
    """
    _require_sharding(ranks)
    for size in SIZES:
        with scenario(f"{size} ranks, a sharded optimizer"):
            for rank, output in enumerate(ranks.values(size, _MINIMIZE, _extra_tasks(ranks, size))):
                actual = output or "it returned"
                expect("step" in actual, f"minimize() on rank {rank}", "an error that names step()", actual)
