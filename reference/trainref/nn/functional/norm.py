"""Layer and batch normalization."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

from trainref.device import is_half
from trainref.device.dtypes import float32
from trainref.nn.functional.fused_norm import try_layer_norm
from trainref.ops import network
from trainref.tensor import Tensor, arithmetic, autocast, no_grad
from trainref.tensor.dispatch import apply, autocast_for, cast
from trainref.tensor.promotion import as_floating


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
) -> Tensor:
    """Standardize the trailing axes. `weight` and `bias` are flat, with one value for each element there."""
    x = autocast_for("layer_norm", as_floating(x))
    shape = list(normalized_shape) if isinstance(normalized_shape, Sequence) else [normalized_shape]
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"the input has the shape {x.shape}; expected it to end in {shape}")
    if len(shape) == 1 and (fused := try_layer_norm(x, weight, bias, float(epsilon))) is not None:
        return fused
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    standardized = apply(network.STANDARDIZE, x, axes=axes, epsilon=float(epsilon))
    return _scale_and_shift(standardized, weight, bias, shape)


def batch_norm(
    x: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
) -> Tensor:
    """Standardize each channel: in training by the batch's statistics, and otherwise by the running ones.

    Training also sets running = momentum * running + (1 - momentum) * batch, with the biased variance.
    """
    x = autocast_for("batch_norm", as_floating(x))
    if data_format not in ("NC", "NCL", "NLC", "NCHW", "NHWC"):
        raise ValueError(f"data_format is {data_format!r}; expected NC, NCL, NLC, NCHW or NHWC")
    channel = x.ndim - 1 if data_format.endswith("C") else 1
    if x.ndim < 2 or x.shape[channel] != running_mean.size:
        raise ValueError(
            f"the input has the shape {x.shape}; expected {running_mean.size} channels in {data_format} order"
        )
    axes = tuple(axis for axis in range(x.ndim) if axis != channel)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if not training:
        standardized = (x - running_mean.reshape(shape)) / (running_var.reshape(shape) + epsilon).sqrt()
        return _scale_and_shift(cast(standardized, x.dtype), weight, bias, shape)
    if x.size == 0:
        raise ValueError(f"an empty batch, of shape {x.shape}, has no statistics")
    standardized = apply(network.STANDARDIZE, x, axes=axes, epsilon=float(epsilon))
    out = _scale_and_shift(standardized, weight, bias, shape)
    is_mixed = autocast.current.policy is not None
    with no_grad(), autocast.suspended() if is_mixed else nullcontext():
        x = _widened(x)  # a square overflows float16 from 256 on
        mean = x.mean(axes, keepdim=True)
        _track(running_mean, mean, momentum, is_mixed)
        _track(running_var, (x - mean).square().mean(axes), momentum, is_mixed)
    return out


def _widened(x: Tensor) -> Tensor:
    return cast(x, float32) if is_half(x.dtype) else x


def _track(running: Tensor, batch: Tensor, momentum: float, may_overflow: bool) -> None:
    tracked = _widened(running) * momentum + batch.reshape(running.shape) * (1 - momentum)
    # A loss scaler skips the step of a batch that overflows, but the statistics would stay NaN for good.
    running[...] = arithmetic.where(tracked.abs() < math.inf, tracked, running) if may_overflow else tracked


def _scale_and_shift(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: list[int]) -> Tensor:
    out = x
    if weight is not None:
        out = out * (weight if weight.shape == shape else weight.reshape(shape))
    if bias is not None:
        out = out + (bias if bias.shape == shape else bias.reshape(shape))
    return cast(out, x.dtype)
