"""Each rank's batches, the result of training on all of them in one process, and the tolerances."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from trainconform.arrays import Tolerance, compare
from trainconform.backend import Array, Arrays, Batch, Group, ReplicaPlan
from trainconform.harness.expect import expect_equal
from trainconform.harness.verdict import Violation
from trainconform.scenarios import mlp

ROWS = 12
"""The global batch size."""
# These allow float32 sums in any order. Adam divides by the gradient, which magnifies rounding errors.
WEIGHT_RTOL, GRADIENT_RTOL = 1e-6, 1e-5
UPDATE_RTOL = {"sgd": 1e-5, "adam": 1e-3}


@dataclass(frozen=True)
class Trajectory:
    """The weights before each step and after the last, and each step's gradients."""

    weights: list[Arrays]
    gradients: list[Arrays] = field(default_factory=list)

    def after(self, steps: int) -> "Trajectory":
        return Trajectory(self.weights[steps:], self.gradients[steps:])


def batches(plan: ReplicaPlan, step: int, rank: int, size: int) -> list[Batch]:
    """The rank's share of a step's rows, which do not depend on the number of ranks."""
    inputs, targets = (
        whole[:, rank::size] for whole in mlp.random_batch(plan.net, [7, step], (plan.accumulate, ROWS))
    )
    # Layer 1 is used by all ranks, by the first, by the last, by none, and by all again.
    bypass = plan.unused and not (True, rank == 0, rank == size - 1, False)[step % 4]
    return [Batch(x.copy(), y.copy(), bypass) for x, y in zip(inputs, targets, strict=True)]


def one_process(plan: ReplicaPlan, steps: range, size: int) -> Trajectory:
    """Trains in float64 on the batches of all ranks."""
    weights = {name: value.astype(np.float64) for name, value in plan.net.weights().items()}
    groups = {name: group for group in plan.groups or [Group(tuple(weights))] for name in group.names}
    zeros = {name: np.zeros_like(value) for name, value in weights.items()}
    means, squares = dict(zeros), dict(zeros)
    trajectory = Trajectory([dict(weights)])
    for count, step in enumerate(steps, 1):
        per_batch = [
            mlp.gradients(plan.net, weights, batch.inputs, batch.targets, bypass=batch.bypass)
            for rank in range(size)
            for batch in batches(plan, step, rank, size)
        ]
        gradients = {name: np.mean([(zeros | each)[name] for each in per_batch], axis=0) for name in weights}
        norm = np.sqrt(sum(np.sum(gradient**2) for gradient in gradients.values()))
        scale = min(1, plan.clip_norm / norm) if plan.clip_norm else 1
        for name, group in groups.items():
            change = scale * gradients[name] + group.weight_decay * weights[name]
            if plan.optimizer == "adam":
                means[name] = 0.9 * means[name] + 0.1 * change
                squares[name] = 0.999 * squares[name] + 0.001 * change**2
                change = means[name] / (1 - 0.9**count) / (np.sqrt(squares[name] / (1 - 0.999**count)) + 1e-8)
            weights[name] = weights[name] - plan.learning_rate * group.rate_factor * change
        trajectory.gradients.append(gradients)
        trajectory.weights.append(dict(weights))
    return trajectory


def expect_close_trajectories(
    by_rank: Sequence[Trajectory], expected: Trajectory, optimizer: str, first_step: int = 1
) -> None:
    """Reports the first step in which a rank's gradients or weights are outside the tolerance."""
    start = expected.weights[0]
    for (index, weights), (rank, found) in product(enumerate(expected.weights[1:]), enumerate(by_rank)):
        step = f"rank {rank}, step {first_step + index}"
        if found.gradients:
            tolerance = GRADIENT_RTOL * _largest(list(expected.gradients[index].values()))
            _expect_close(found.gradients[index], expected.gradients[index], tolerance, f"{step}, gradients")
        movement = _largest([weights[name] - start[name] for name in start])
        tolerance = WEIGHT_RTOL * _largest(list(weights.values())) + UPDATE_RTOL[optimizer] * movement
        _expect_close(found.weights[index + 1], weights, tolerance, f"{step}, weights")


def _largest(arrays: Sequence[Array]) -> float:
    return max(float(np.abs(array).max()) for array in arrays)


def _expect_close(actual: Arrays, expected: Arrays, atol: float, subject: str) -> None:
    for name in expected:
        expect_equal(list(actual[name].shape), list(expected[name].shape), f"{subject}, the shape of {name}")
        if difference := compare(actual[name], expected[name], Tolerance(atol), name):
            hint = _scale_hint(actual[name], expected[name], difference.index or (), atol, name)
            raise Violation(subject, difference.expected, difference.actual + hint)


def _scale_hint(actual: Array, expected: Array, index: tuple[int, ...], atol: float, name: str) -> str:
    """A constant factor points to a sum in place of a mean, or the like."""
    ratio = actual[index] / expected[index] if expected[index] else 1.0
    is_scaled = abs(ratio - 1) > 0.01 and not compare(actual, ratio * expected, Tolerance(atol, rtol=1e-3))
    return f"; all of {name} is {ratio:.3g} times the expected value" if is_scaled else ""
