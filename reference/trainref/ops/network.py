"""The operators that neural networks spend their time in."""

import math

import numpy as np

from trainref.device import CPU, Array, device_of, xp
from trainref.device.compiled import Loop
from trainref.device.rows import add_row_to, column_sums, minus_row_maxima, over_row_sums
from trainref.ops.layout import summed_into_rows
from trainref.ops.registry import Operator, define, register


def _product_like(x: Array, y: Array, like: Array) -> Array:
    """Return `x @ y`, transposed in memory as `like` is. The gradient of what that views is then not."""
    strides = like.strides
    if strides[-2] < strides[-1]:
        return _product_like(y.swapaxes(-1, -2), x.swapaxes(-1, -2), like.swapaxes(-1, -2)).swapaxes(-1, -2)
    # As attention's heads, which lie side by side in each row.
    is_interleaved = like.ndim > 2 and strides[-1] < strides[-3] < strides[-2]
    if is_interleaved and x.shape[:-2] == y.shape[:-2] == like.shape[:-2] and device_of(like) is CPU:
        return np.matmul(x, y, out=np.empty_like(like))
    return x @ y


# Both inputs have two axes or more.
MATMUL = define(
    "matmul",
    lambda x, y: x @ y,
    lambda g, out, x, y: _product_like(g, y.swapaxes(-1, -2), x),
    lambda g, out, x, y: _product_like(x.swapaxes(-1, -2), g, y),
)


def _rows(x: Array) -> Array:
    """Fold the leading axes into one, since one large product is faster than a batch of small ones."""
    return x if x.ndim == 2 else x.reshape(-1 if x.size else math.prod(x.shape[:-1]), x.shape[-1])


def _linear(x: Array, weight: Array, *bias: Array) -> Array:
    out = _rows(x) @ weight
    if bias:
        out = add_row_to(out, bias[0], overwrite=True)
    return out if x.ndim == 2 else out.reshape(*x.shape[:-1], weight.shape[1])


LINEAR = define(
    "linear",
    _linear,
    lambda g, out, x, weight, *bias: _linear(g, weight.T),
    lambda g, out, x, weight, *bias: _product_like(_rows(x).T, _rows(g), weight),
    lambda g, out, x, weight, bias: column_sums(_rows(g)),
)

_relu = Loop("relu", lambda x: xp(x).maximum(x, 0), is_elementwise=True)
_relu_gradient = Loop("relu_gradient", lambda g, out: g * (out > 0), is_elementwise=True)
RELU = define("relu", lambda x: _relu(x), lambda g, out, x: _relu_gradient(g, out))

_GELU_CUBIC = 0.044715
_GELU_SCALE = math.sqrt(2 / math.pi)


def _normal_cdf(x: Array, approximate: bool) -> Array:
    if approximate:
        return 0.5 + 0.5 * xp(x).tanh(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))
    return 0.5 + 0.5 * device_of(x).kernels.erf(x * math.sqrt(0.5))


def _gelu_gradient(g: Array, out: Array, x: Array, approximate: bool) -> Array:
    cdf = _normal_cdf(x, approximate)
    if approximate:
        density = 2 * _GELU_SCALE * cdf * (1 - cdf) * (1 + 3 * _GELU_CUBIC * x * x)
    else:
        density = xp(x).exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return g * (cdf + x * density)


GELU = define("gelu", lambda x, approximate: x * _normal_cdf(x, approximate), _gelu_gradient)


def _softmax(x: Array, axis: int) -> Array:
    if axis == x.ndim - 1:
        shifted = minus_row_maxima(x)
        return over_row_sums(xp(x).exp(shifted, shifted), overwrite=True)
    powers = xp(x).exp(x - x.max(axis=axis, keepdims=True))
    return powers / powers.sum(axis=axis, keepdims=True)


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis=axis, keepdims=True)
    return shifted - xp(x).log(xp(x).exp(shifted).sum(axis=axis, keepdims=True))


def _softmax_gradient_along(g: Array, out: Array, axis: int = -1) -> Array:
    return out * (g - (g * out).sum(axis=axis, keepdims=True))


_softmax_gradient_of_rows = Loop("softmax_gradient", _softmax_gradient_along)


def _softmax_gradient(g: Array, out: Array, x: Array, axis: int) -> Array:
    return _softmax_gradient_of_rows(g, out) if axis == x.ndim - 1 else _softmax_gradient_along(g, out, axis)


SOFTMAX = define("softmax", _softmax, _softmax_gradient)
LOG_SOFTMAX = define(
    "log_softmax", _log_softmax, lambda g, out, x, axis: g - xp(x).exp(out) * g.sum(axis=axis, keepdims=True)
)


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axis=axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _center(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array]:
    """Return `x` less its mean, and its standard deviation."""
    centered = x - _mean(x, axes)
    return centered, xp(x).sqrt(_mean(centered * centered, axes) + epsilon)


def _standardize_over(x: Array, epsilon: float, axes: tuple[int, ...] = (-1,)) -> Array:
    centered, deviation = _center(x, axes, epsilon)
    return centered / deviation


def _standardize_gradient_over(
    g: Array, out: Array, x: Array, epsilon: float, axes: tuple[int, ...] = (-1,)
) -> Array:
    _, deviation = _center(x, axes, epsilon)
    return (g - _mean(g, axes) - out * _mean(g * out, axes)) / deviation


_standardize_rows = Loop("standardize", _standardize_over)
_standardize_gradient_of_rows = Loop("standardize_gradient", _standardize_gradient_over)


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    return _standardize_rows(x, epsilon) if axes == (x.ndim - 1,) else _standardize_over(x, epsilon, axes)


def _standardize_gradient(g: Array, out: Array, x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    if axes == (x.ndim - 1,):
        return _standardize_gradient_of_rows(g, out, x, epsilon)
    return _standardize_gradient_over(g, out, x, epsilon, axes)


STANDARDIZE = define("standardize", _standardize, _standardize_gradient)


def check_range(indices: Array, size: int, what: str, ignored: int | None = None) -> None:
    """Raise unless all indices are in [0, size). A GPU raises later."""

    def error(found: int) -> ValueError:
        return ValueError(f"{what} {found} is out of range; expected 0 to {size - 1}")

    device_of(indices).check_indices(indices, range(size), error, ignored)


def _embedding(weight: Array, ids: Array) -> Array:
    check_range(ids, len(weight), "the id")
    return weight.take(ids, axis=0)


EMBEDDING = define(
    "embedding",
    _embedding,
    lambda g, out, weight, ids: summed_into_rows(g, ids, weight.shape),
    moves_data=True,
)


def _one_hot(ids: Array, classes: int) -> Array:
    check_range(ids, classes, "the id")
    return (ids[..., None] == xp(ids).arange(classes)).astype("float32")


ONE_HOT = define("one_hot", _one_hot)


def _mean_cross_entropy(x: Array, labels: Array, ignore_index: int) -> Array:
    check_range(labels, x.shape[1], "the label", ignored=ignore_index)
    return device_of(x).kernels.mean_cross_entropy(x, labels, ignore_index)


def _mean_cross_entropy_gradient(g: Array, out: Array, x: Array, labels: Array, ignore_index: int) -> Array:
    return device_of(x).kernels.mean_cross_entropy_gradient(g, x, labels, ignore_index)


# The usual loss in one piece. Built from the operators around it, it is most of a small step's launches.
MEAN_CROSS_ENTROPY = define("mean_cross_entropy", _mean_cross_entropy, _mean_cross_entropy_gradient)


def _negative_pick(x: Array, labels: Array, ignore_index: int) -> Array:
    """Return `-x[row, labels[row]]` for each row, and 0 where the label is the ignored one."""
    counted = labels != ignore_index
    columns = labels * counted
    check_range(columns, x.shape[1], "the label")
    return xp(x).where(counted, -x[xp(x).arange(len(x)), columns], 0)


def _negative_pick_gradient(g: Array, out: Array, x: Array, labels: Array, ignore_index: int) -> Array:
    counted = labels != ignore_index
    gradient = xp(x).zeros(x.shape, g.dtype)
    gradient[xp(x).arange(len(x)), labels * counted] = -g * counted
    return gradient


NEGATIVE_PICK = define("negative_pick", _negative_pick, _negative_pick_gradient)


def _total(counts: Array, like: Array) -> Array:
    total = counts.sum().astype(like.dtype)
    return xp(like).where(total == 0, 1, total)


# The sum of `x` over the sum of `counts`, which are constants. Where nothing counts, the divisor is 1.
COUNTED_MEAN = define(
    "counted_mean",
    lambda x, counts: x.sum() / _total(counts, x),
    lambda g, out, x, counts: xp(x).ones_like(x) * (g / _total(counts, x)),
)


def _dropout(x: Array, key: int, p: float) -> Array:
    return device_of(x).kernels.dropout(x, key, p)


# The key is an input, not an attribute, because it differs from call to call.
DROPOUT = define("dropout", _dropout, lambda g, out, x, key, p: _dropout(g, key, p))


def _raise_lost(g: Array, out: Array, *inputs: Array, name: str) -> Array:
    raise RuntimeError(
        f"the gradient of the PyLayer {name} is Python code, which a saved program does not hold"
    )


# Marks `x` as the output of a PyLayer on `sources`, so that training through it fails rather than goes wrong.
LOST_GRADIENT = register(
    Operator("lost_gradient", lambda x, *sources, name: x, lambda position: _raise_lost, moves_data=True)
)
