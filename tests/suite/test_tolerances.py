"""The parallel clauses must pass any order of summation, and still see a small fault."""

from dataclasses import replace

import numpy as np
import pytest

from plain.parallel import PlainParallel
from plain.ranks import Alone
from trainconform.backend import Batch
from trainconform.clauses.parallel import one_process
from trainconform.clauses.parallel.one_process import Trajectory, batches, expect_close_trajectories
from trainconform.clauses.parallel.steps import REPLICATED
from trainconform.harness.verdict import Violation

STEPS = range(6)
each_trial = pytest.mark.parametrize("trial", REPLICATED, ids=lambda trial: trial.label)


def in_float32(plan, seed, scale=1.0):
    """The rows are shuffled, and summed in pieces of a random size."""
    random, part = np.random.default_rng(seed), PlainParallel()
    part.peers = Alone()
    replica = part.build(plan)
    trajectory = Trajectory([dict(replica.values)])
    for step in STEPS:
        whole = batches(plan, step, 0, 1)
        inputs, targets = np.vstack([b.inputs for b in whole]), np.vstack([b.targets for b in whole])
        pieces = np.split(random.permutation(len(inputs)), random.choice([1, 2, 3, 4, 6, 12]))
        part.backward(replica, [Batch(inputs[rows], targets[rows]) for rows in pieces])
        replica.gradients = {name: value * scale for name, value in replica.gradients.items()}
        part.step(replica)
        trajectory.weights.append(dict(replica.values))
        trajectory.gradients.append(replica.gradients)
    assert replica.values["w0"].dtype == np.float32
    return trajectory


@each_trial
def test_any_order_passes_with_a_third_of_the_tolerance(trial, monkeypatch):
    for name in ("WEIGHT_RTOL", "GRADIENT_RTOL"):
        monkeypatch.setattr(one_process, name, getattr(one_process, name) / 3)
    monkeypatch.setattr(one_process, "UPDATE_RTOL", {k: v / 3 for k, v in one_process.UPDATE_RTOL.items()})
    trajectories = [in_float32(trial.plan, seed) for seed in range(30)]
    for expected in (one_process.one_process(trial.plan, STEPS, 3), trajectories[0]):
        expect_close_trajectories(trajectories, expected, trial.plan.optimizer)


def test_sgds_weights_alone_show_a_gradient_that_is_a_thousandth_too_large():
    plan = REPLICATED[0].plan
    found = Trajectory(in_float32(plan, 0, scale=1.001).weights)
    with pytest.raises(Violation, match="step 1, weights"):
        expect_close_trajectories([found], one_process.one_process(plan, STEPS, 2), "sgd")


def test_not_a_number_is_never_close():
    plan = REPLICATED[0].plan
    with pytest.raises(Violation, match="nan"):
        expect_close_trajectories(
            [in_float32(plan, 0, np.nan)], one_process.one_process(plan, STEPS, 2), "sgd"
        )


@each_trial
def test_each_option_changes_the_first_step(trial):
    plain = replace(REPLICATED[0].plan, learning_rate=trial.plan.learning_rate)
    found, expected = (one_process.one_process(plan, range(1), 2) for plan in (trial.plan, plain))
    if trial.plan == plain:
        expect_close_trajectories([found], expected, "sgd")
    else:
        with pytest.raises(Violation):
            expect_close_trajectories([found], expected, "sgd")
