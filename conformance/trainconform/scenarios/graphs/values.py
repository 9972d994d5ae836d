"""The batches of a graph part's model, and the tolerance for its results."""

import numpy as np

from trainconform.arrays import Tolerance
from trainconform.backend import Array, GraphPlan
from trainconform.harness.expect import expect_within
from trainconform.scenarios import mlp

ROWS = 8
# Allows float32 sums in any order, fused multiply-adds and a compiler's own exp and tanh. It is relative to
# the array's largest element, since a small one may be the difference of large ones.
_TOLERANCE, _MIN_SCALE = 5e-5, 0.1


def batch(plan: GraphPlan, number: int, rows: int = ROWS) -> tuple[Array, Array]:
    return mlp.random_batch(plan.net, [11, number], (rows,))


def expect_close(actual: Array, expected: Array, subject: str, name: str = "") -> None:
    scale = max(float(np.abs(expected).max()), _MIN_SCALE)
    expect_within(actual, expected, Tolerance(atol=_TOLERANCE * scale), subject, name)
