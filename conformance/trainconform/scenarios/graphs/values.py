"""What a graph part's model must compute, in float64, and how near a backend must come to that."""

from collections.abc import Mapping

import numpy as np

from trainconform.backend import Array, Arrays, GraphPlan
from trainconform.harness.expect import expect
from trainconform.harness.verdict import Violation

ROWS = 8
EPSILON = 1e-5
# Room for float32 sums in any order, fused multiply-adds and a compiler's own exp and tanh. It is a share of
# an array's largest value, since a small one may be the difference of large ones.
TOLERANCE, LEAST_SCALE = 5e-5, 0.1


def batch(plan: GraphPlan, number: int, rows: int = ROWS) -> tuple[Array, Array]:
    """Inputs and targets that depend on the number alone."""
    random, sizes = np.random.default_rng([11, number]), plan.net.sizes
    inputs, targets = (
        random.uniform(-1, 1, (rows, width)).astype(np.float32) for width in (sizes[0], sizes[-1])
    )
    return inputs, targets


def _layers(plan: GraphPlan, values: Arrays, inputs: Array, training: bool) -> list[Array]:
    """What each dense layer is given, and then the outputs before dropout."""
    seen, depth = [inputs.astype(np.float64)], len(plan.net.sizes) - 1
    for layer in range(depth):
        sums = seen[-1] @ values[f"w{layer}"] + values[f"b{layer}"]
        if layer == 0 and plan.net.batch_norm:
            mean, variance = (sums.mean(0), sums.var(0)) if training else (values["mean"], values["variance"])
            sums = (sums - mean) / np.sqrt(variance + EPSILON)
        seen.append(np.tanh(sums) if layer < depth - 1 else sums)
    return seen


def outputs_of(plan: GraphPlan, values: Arrays, inputs: Array, training: bool = True) -> Array:
    """Before dropout."""
    return _layers(plan, values, inputs, training)[-1]


def gradients_of(
    plan: GraphPlan, values: Arrays, inputs: Array, targets: Array, mask: Array | float = 1.0
) -> Arrays:
    """Of the mean squared error, when dropout multiplies the outputs by `mask`."""
    assert not plan.net.batch_norm
    *seen, outputs = _layers(plan, values, inputs, training=True)
    slope = 2 * (outputs * mask - targets) * mask / targets.size
    factor = 1.0 if plan.custom_gradient is None else plan.custom_gradient
    gradients: Arrays = {}
    for layer, below in reversed(list(enumerate(seen))):
        gradients |= {f"w{layer}": below.T @ slope, f"b{layer}": slope.sum(0)}
        slope = slope @ values[f"w{layer}"].T * (1 - below**2) * factor
    return gradients


def expect_close(found: Array, due: Array, subject: str, name: str = "") -> None:
    expect(found.shape == due.shape, f"{subject}, shape", str(list(due.shape)), str(list(found.shape)))
    tolerance = TOLERANCE * max(float(np.abs(due).max()), LEAST_SCALE)
    # Written so that NaN is far.
    far = ~(np.abs(found.astype(np.float64) - due) <= tolerance)
    if far.any():
        index = next(at for at in np.ndindex(due.shape) if far[at])
        place = f"{name}{list(index)} = " if index else ""
        raise Violation(
            subject, f"{place}{due[index]:.7g} within {tolerance:.1g}", f"{place}{found[index]:.7g}"
        )


def expect_all_close(found: Mapping[str, Array | None], due: Arrays, subject: str) -> None:
    for name, value in due.items():
        if (actual := found[name]) is None:
            raise Violation(subject, f"one for {name}", "there is none")
        expect_close(actual, value, subject, name)
