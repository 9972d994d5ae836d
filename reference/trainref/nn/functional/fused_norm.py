"""Eager layer norm as one compiled loop each way. It has the bits of the three operators that it stands for.

A captured program keeps those operators, which saved programs and ONNX know, and which its plan fuses.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from trainref.device import Array, compiled, rows
from trainref.ops.network import STANDARDIZE
from trainref.tensor import Tensor, autocast, capturing, is_grad_enabled
from trainref.tensor.graph import record_joint


def try_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor | None:
    """Normalize the last axis, or return None if the loop does not fit."""
    if capturing.current.recorder is not None or autocast.current.policy is not None:
        return None
    if (loops := compiled.library()) is None or not (isinstance(weight, Tensor) and isinstance(bias, Tensor)):
        return None
    values, scale, records = x.array, weight.array, is_grad_enabled()
    # The backward pass reads `x` again, and one that wants no gradient may be overwritten before that.
    if type(values) is not np.ndarray or values.ndim < 2 or (records and x.stop_gradient):
        return None
    out = Tensor(np.empty(values.shape, values.dtype))
    if not loops.layer_norm((out.array, values, scale, bias.array, epsilon)):
        return None
    if not records:
        return out
    wants_bias, wants_weight = not bias.stop_gradient, not weight.stop_gradient

    def gradients(of_outputs: Sequence[Array | None]) -> Iterator[tuple[Tensor, Array]]:
        g: Array = of_outputs[0]
        of_x, of_weight = np.empty(values.shape, values.dtype), np.zeros(scale.shape, scale.dtype)
        if not loops.layer_norm_gradients((of_x, g, values, scale, epsilon, of_weight)):
            of_x, of_weight = _gradients_in_turn(g, values, scale, epsilon)
        if wants_bias:
            yield bias, rows.column_sums(g)
        if wants_weight:
            yield weight, of_weight
        yield x, of_x

    record_joint("layer_norm", gradients, [out], [each.last_write for each in (x, weight, bias, out)])
    return out


def _gradients_in_turn(g: Array, x: Array, weight: Array, epsilon: float) -> tuple[Array, Array]:
    options, rule = {"axes": (x.ndim - 1,), "epsilon": epsilon}, STANDARDIZE.rule_for(0)
    assert rule is not None
    standardized = STANDARDIZE.forward(x, **options)
    return rule(rows.multiply(g, weight), standardized, x, **options), rows.column_sums(g * standardized)
