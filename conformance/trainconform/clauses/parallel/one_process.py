"""Each rank's batches, what one process makes of them all, and how near a backend must come to that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from trainconform.backend import Array, Arrays, Batch, Group, ReplicaPlan
from trainconform.harness.expect import expect_equal
from trainconform.harness.verdict import Violation

ROWS = 12
"""In a batch, over all ranks."""
# Room for float32 sums in any order. Adam divides by the gradient, which enlarges a small one's rounding.
OF_WEIGHT, OF_GRADIENT = 1e-6, 1e-5
OF_MOVEMENT = {"sgd": 1e-5, "adam": 1e-3}


@dataclass(frozen=True)
class Trajectory:
    """The weights before each step and after the last, and each step's gradients."""

    weights: list[Arrays]
    gradients: list[Arrays] = field(default_factory=list)

    def after(self, steps: int) -> "Trajectory":
        return Trajectory(self.weights[steps:], self.gradients[steps:])


def batches(plan: ReplicaPlan, step: int, rank: int, size: int) -> list[Batch]:
    """The rank's share of a step's rows, which do not depend on the number of ranks."""
    random = np.random.default_rng([7, step])
    inputs, targets = (
        random.uniform(-1, 1, (plan.accumulate, ROWS, width)).astype(np.float32)[:, rank::size]
        for width in (plan.net.sizes[0], plan.net.sizes[-1])
    )
    # Layer 1 is used by all ranks, by the first, by the last, by none, and by all again.
    bypass = plan.unused and not (True, rank == 0, rank == size - 1, False)[step % 4]
    return [Batch(x.copy(), y.copy(), bypass) for x, y in zip(inputs, targets, strict=True)]


def one_process(plan: ReplicaPlan, steps: range, size: int) -> Trajectory:
    """In float64, on the batches of all ranks."""
    weights = {name: value.astype(np.float64) for name, value in plan.net.weights().items()}
    groups = {name: group for group in plan.groups or [Group(tuple(weights))] for name in group.names}
    means, squares = ({name: np.zeros_like(value) for name, value in weights.items()} for _ in range(2))
    trajectory = Trajectory([dict(weights)])
    for count, step in enumerate(steps, 1):
        each = [
            _gradients(weights, batch) for rank in range(size) for batch in batches(plan, step, rank, size)
        ]
        gradients = {name: np.mean([one[name] for one in each], axis=0) for name in weights}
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


def _gradients(weights: Arrays, batch: Batch) -> Arrays:
    *hidden, last = (layer for layer in range(len(weights) // 2) if not (batch.bypass and layer == 1))
    seen = [batch.inputs.astype(np.float64)]
    for layer in hidden:
        seen.append(np.tanh(seen[-1] @ weights[f"w{layer}"] + weights[f"b{layer}"]))
    slope = 2 * (seen[-1] @ weights[f"w{last}"] + weights[f"b{last}"] - batch.targets) / batch.targets.size
    gradients = {name: np.zeros_like(value) for name, value in weights.items()}
    for layer, below in reversed(list(zip([*hidden, last], seen, strict=True))):
        gradients[f"w{layer}"], gradients[f"b{layer}"] = below.T @ slope, slope.sum(axis=0)
        slope = slope @ weights[f"w{layer}"].T * (1 - below**2)
    return gradients


def expect_close_trajectories(
    by_rank: Sequence[Trajectory], due: Trajectory, optimizer: str, first_step: int = 1
) -> None:
    """Names the first step in which a rank's gradients or weights are further off than rounding explains."""
    start = due.weights[0]
    for (index, weights), (rank, found) in product(enumerate(due.weights[1:]), enumerate(by_rank)):
        step = f"rank {rank}, step {first_step + index}"
        if found.gradients:
            tolerance = OF_GRADIENT * _largest(list(due.gradients[index].values()))
            _expect_close(found.gradients[index], due.gradients[index], tolerance, f"{step}, gradients")
        movement = _largest([weights[name] - start[name] for name in start])
        tolerance = OF_WEIGHT * _largest(list(weights.values())) + OF_MOVEMENT[optimizer] * movement
        _expect_close(found.weights[index + 1], weights, tolerance, f"{step}, weights")


def _largest(arrays: Sequence[Array]) -> float:
    return max(float(np.abs(array).max()) for array in arrays)


def _expect_close(actual: Mapping[str, Array], expected: Arrays, tolerance: float, subject: str) -> None:
    for name, due in expected.items():
        found = actual[name]
        expect_equal(list(found.shape), list(due.shape), f"{subject}, the shape of {name}")
        gaps = np.abs(found - due)
        if not gaps.max() <= tolerance:
            index = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
            place = f"{name}{list(index)}"
            ratio = found[index] / due[index] if due[index] else 1.0
            is_scaled = abs(ratio - 1) > 0.01 and np.allclose(found, ratio * due, rtol=1e-3, atol=tolerance)
            hint = f"; all of {name} is {ratio:.3g} times what is due" if is_scaled else ""
            raise Violation(
                subject,
                f"{place} = {due[index]:.7g}, within {tolerance:.1g}",
                f"{place} = {found[index]:.7g}{hint}",
            )
