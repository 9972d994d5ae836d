"""The operators that neural networks spend their time in."""

import math

from trainref.device import Array, xp
from trainref.device.kernels import check_indices, erf, random_words, scatter_add
from trainref.ops.registry import define

# Both inputs have two axes or more.
MATMUL = define(
    "matmul",
    lambda x, y: x @ y,
    lambda g, out, x, y: g @ y.swapaxes(-1, -2),
    lambda g, out, x, y: x.swapaxes(-1, -2) @ g,
)


def _rows(x: Array) -> Array:
    """Fold the leading axes into one, since one large product is faster than a batch of small ones."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _linear(x: Array, weight: Array, *bias: Array) -> Array:
    out = _rows(x) @ weight
    if bias:
        out += bias[0]
    return out.reshape(*x.shape[:-1], weight.shape[1])


LINEAR = define(
    "linear",
    _linear,
    lambda g, out, x, weight, *bias: (_rows(g) @ weight.T).reshape(x.shape),
    lambda g, out, x, weight, *bias: _rows(x).T @ _rows(g),
    lambda g, out, x, weight, bias: _rows(g).sum(axis=0),
)

RELU = define("relu", lambda x: xp().maximum(x, 0), lambda g, out, x: g * (x > 0))

_GELU_CUBIC = 0.044715
_GELU_SCALE = math.sqrt(2 / math.pi)


def _normal_cdf(x: Array, approximate: bool) -> Array:
    if approximate:
        return 0.5 + 0.5 * xp().tanh(_GELU_SCALE * x * (1 + _GELU_CUBIC * x * x))
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def _gelu_gradient(g: Array, out: Array, x: Array, approximate: bool) -> Array:
    cdf = _normal_cdf(x, approximate)
    if approximate:
        density = 2 * _GELU_SCALE * cdf * (1 - cdf) * (1 + 3 * _GELU_CUBIC * x * x)
    else:
        density = xp().exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return g * (cdf + x * density)


GELU = define("gelu", lambda x, approximate: x * _normal_cdf(x, approximate), _gelu_gradient)


def _softmax(x: Array, axis: int) -> Array:
    powers = xp().exp(x - x.max(axis=axis, keepdims=True))
    return powers / powers.sum(axis=axis, keepdims=True)


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis=axis, keepdims=True)
    return shifted - xp().log(xp().exp(shifted).sum(axis=axis, keepdims=True))


SOFTMAX = define(
    "softmax", _softmax, lambda g, out, x, axis: out * (g - (g * out).sum(axis=axis, keepdims=True))
)
LOG_SOFTMAX = define(
    "log_softmax", _log_softmax, lambda g, out, x, axis: g - xp().exp(out) * g.sum(axis=axis, keepdims=True)
)


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axis=axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _center(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array]:
    """Return `x` less its mean, and its standard deviation."""
    centered = x - _mean(x, axes)
    return centered, xp().sqrt(_mean(centered * centered, axes) + epsilon)


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    centered, deviation = _center(x, axes, epsilon)
    return centered / deviation


def _standardize_gradient(g: Array, out: Array, x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    _, deviation = _center(x, axes, epsilon)
    return (g - _mean(g, axes) - out * _mean(g * out, axes)) / deviation


STANDARDIZE = define("standardize", _standardize, _standardize_gradient)


def _embedding(weight: Array, ids: Array) -> Array:
    check_indices(ids, len(weight), "the id")
    return weight.take(ids, axis=0)


def _embedding_gradient(g: Array, out: Array, weight: Array, ids: Array) -> Array:
    gradient = xp().zeros(weight.shape, g.dtype)
    scatter_add(gradient, ids, g)
    return gradient


EMBEDDING = define("embedding", _embedding, _embedding_gradient, moves_data=True)


def _negative_pick(x: Array, labels: Array, ignore_index: int) -> Array:
    """Return `-x[row, labels[row]]` for each row, and 0 where the label is the ignored one."""
    counted = labels != ignore_index
    columns = labels * counted
    check_indices(columns, x.shape[1], "the label")
    return xp().where(counted, -x[xp().arange(len(x)), columns], 0)


def _negative_pick_gradient(g: Array, out: Array, x: Array, labels: Array, ignore_index: int) -> Array:
    counted = labels != ignore_index
    gradient = xp().zeros(x.shape, g.dtype)
    gradient[xp().arange(len(x)), labels * counted] = -g * counted
    return gradient


NEGATIVE_PICK = define("negative_pick", _negative_pick, _negative_pick_gradient)


def _total(counts: Array, like: Array) -> Array:
    total = counts.sum().astype(like.dtype)
    return xp().where(total == 0, 1, total)


# The sum of `x` over the sum of `counts`, which are constants. Where nothing counts, the divisor is 1.
COUNTED_MEAN = define(
    "counted_mean",
    lambda x, counts: x.sum() / _total(counts, x),
    lambda g, out, x, counts: xp().ones_like(x) * (g / _total(counts, x)),
)


def _dropout(x: Array, key: int, p: float) -> Array:
    """Keep element i, scaled, if word i of the key's stream is at least p * 2**32. `p` is below 1."""
    kept = random_words(key, x.size).reshape(x.shape) >= int(p * 2**32)
    return x * kept * (1 / (1 - p))


# The key is an input, not an attribute, because it differs from call to call.
DROPOUT = define("dropout", _dropout, lambda g, out, x, key, p: _dropout(g, key, p))
