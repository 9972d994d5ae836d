"""Training in half precision."""

from typing import Any

import ml_dtypes
import numpy as np

from trainconform.arrays import Tolerance, compare
from trainconform.backend import Array, Net, StatePart, Unsupported
from trainconform.clause import Level, clause
from trainconform.harness.expect import checked_arrays, expect, require
from trainconform.harness.verdict import note, scenario

_NET = Net(sizes=(4, 8))
_HALVES = {"bfloat16": np.dtype(ml_dtypes.bfloat16), "float16": np.dtype(np.float16)}
# The outputs start within 5 of zero, so all gradients are near -4, and Adam adds its rate to each weight.
_TARGET = 16
_STEPS = 64


def _mean_change(state: StatePart, model: Any, dtype: np.dtype[Any], rate: float) -> float:
    """The mean change of the weights with magnitudes between 0.5 and 1, which all have the same ULP."""

    def weights() -> Array:
        found = checked_arrays(state.read(model), ["w0"], "what read() returns")["w0"]
        require(found.dtype == dtype, f"read() of a {dtype} model must give that dtype; found {found.dtype}")
        return found.astype(np.float64)

    first = weights()
    require(
        not compare(first, _NET.weights()["w0"], Tolerance(atol=2**-8, rtol=1e-5)),
        f"a {dtype} model must start from net.weights(), rounded",
    )
    optimizer = state.optimizer(model, rate)
    for _ in range(_STEPS):
        state.step(model, optimizer, np.ones((1, 4), dtype), np.full((1, 8), _TARGET, dtype))
    return float((weights() - first)[abs(first) > 0.5].mean())


def _expect_small_updates_to_add_up(state: StatePart, dtype: np.dtype[Any]) -> None:
    half, rate = state.build_half(_NET, dtype.name), float(np.spacing(np.array(0.75, dtype))) / 8
    expected, control = rate * _STEPS, _mean_change(state, state.build(_NET), np.dtype(np.float32), rate)
    require(
        abs(control - expected) <= expected / 10,
        f"optimizer() must give Adam, which moves float32 weights by {expected:.3g}; found {control:.3g}",
    )
    with scenario(f"{dtype} parameters; {_STEPS} updates of an eighth of their resolution"):
        change = _mean_change(state, half, dtype, rate)
        is_close = abs(change - expected) <= expected / 2
        expect(is_close, "the weights' mean change", f"about {expected:.3g}", f"{change:.3g}")


@clause(
    "precision.small-updates",
    Level.STRICT,
    source="Paddle, Adam's multi_precision",
    cost="Training silently stalls at a much higher loss than in float32.",
    cure="Update a float32 master copy of the weights, or use compensated summation or stochastic rounding.",
)
def small_updates(state: StatePart) -> None:
    """Updates smaller than the resolution of half-precision parameters still accumulate.

    A dense layer in bfloat16 and in float16 gets a steady gradient, so each Adam update equals the learning
    rate. After 64 updates of 1/8 ULP, the weights must have moved by the sum on average, within 50%. Float32
    weights are the control. Autocast with float32 parameters is out of scope.
    """
    lacking = {}
    for name, dtype in _HALVES.items():
        try:
            _expect_small_updates_to_add_up(state, dtype)
        except Unsupported as reason:
            lacking[name] = reason
    if len(lacking) == len(_HALVES):
        raise lacking["bfloat16"]
    for name, why in lacking.items():
        note(f"{name} was not tried: {why}")
