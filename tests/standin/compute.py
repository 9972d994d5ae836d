"""The array functions that are allowed, each forwarded to NumPy with the arguments that CuPy takes."""

import numpy as np

from standin import copies, real
from standin.array import allocate, launch, ndarray, require_array, view_of
from standin.host_memory import bytes_of, poison_for

UFUNCS = """
    abs absolute add bitwise_and bitwise_or bitwise_xor ceil copysign cos divide equal exp expm1 floor fmod
    floor_divide greater greater_equal invert isfinite isinf isnan left_shift less less_equal log log1p
    logical_and logical_not logical_or maximum minimum mod multiply negative not_equal positive power
    reciprocal remainder right_shift rint sign sin sqrt square subtract tanh true_divide
"""

# Functions of one array that are methods too, with the options that are implemented.
REDUCTIONS = {
    "all": "axis keepdims",
    "any": "axis keepdims",
    "argmax": "axis keepdims",
    "argmin": "axis keepdims",
    "cumsum": "axis dtype",
    "max": "axis keepdims",
    "mean": "axis dtype keepdims",
    "min": "axis keepdims",
    "prod": "axis dtype keepdims",
    "sum": "axis dtype keepdims",
}

_PYTHON_SCALARS = (bool, int, float, complex)


def _operands(operands):
    """Return the operands as NumPy takes them, and the device arrays among them."""
    values, arrays = [], []
    for operand in operands:
        if type(operand) is ndarray:
            values.append(operand._values)
            arrays.append(operand)
        elif type(operand) in _PYTHON_SCALARS or isinstance(operand, np.generic):
            values.append(operand)
        else:
            raise TypeError(f"Unsupported type {type(operand)}")
    return values, arrays


def apply_ufunc(gpu, ufunc, operands, out=None, **options):
    values, arrays = _operands(operands)
    if out is not None:
        options["out"] = require_array(out)._values
    return launch(gpu, lambda: ufunc(*values, **options), arrays, out)


def ufunc(gpu, name):
    inputs = getattr(np, name).nin
    function = {"floor_divide": floor_divide, "remainder": remainder}.get(name, getattr(np, name))

    def call(*operands, out=None, casting="same_kind", dtype=None):
        if len(operands) == inputs + 1 and out is None:
            *operands, out = operands
        if len(operands) != inputs:
            raise TypeError(f"Wrong number of arguments for {name!r}")
        return apply_ufunc(gpu, function, operands, out, casting=casting, dtype=dtype)

    return call


def forward(original, implemented, function):
    """Return `function` of one device array, taking the implemented options where `original` has them."""
    by_position, by_keyword = real.parameters(original)
    if not hasattr(original, "__objclass__"):
        del by_position[0]  # the array, which a method's parameters leave out
    allowed = set(implemented.split()) & {*by_position, *by_keyword}

    def call(array, /, *args, **options):
        options = dict(**dict(zip(by_position[: len(args)], args, strict=True)), **options)
        if not options.keys() <= allowed:
            name = min(options.keys() - allowed)
            who = "the stand-in's" if name in by_position + by_keyword else "CuPy's"
            raise TypeError(f"{who} {original.__name__}() takes no argument {name!r}")
        values = require_array(array)._values
        return launch(array._buffer.gpu, lambda: function(values, **options), (array,))

    return call


def argsort(a, axis=-1):
    values = require_array(a)._values
    return launch(a._buffer.gpu, lambda: values.argsort(axis, kind="stable"), (a,))  # CuPy's is always stable


def sort(a, axis=-1):
    values = require_array(a)._values
    return launch(a._buffer.gpu, lambda: np.sort(values, axis, kind="stable"), (a,))


def searchsorted(a, v, side="left"):
    values = require_array(a)._values, require_array(v)._values
    return launch(a._buffer.gpu, lambda: np.searchsorted(*values, side), (a, v))


def matmul(a, b, /, *, out=None):
    if "V" in (require_array(a).dtype.kind, require_array(b).dtype.kind):
        raise TypeError("the stand-in has no bfloat16 matmul, which CuPy supports only in part")
    return apply_ufunc(a._buffer.gpu, np.matmul, (a, b), out)


def floor_divide(x, y, **options):
    """CuPy rounds a float quotient before it takes the floor."""
    return (
        np.floor(x / y, **options) if np.result_type(x, y).kind == "f" else np.floor_divide(x, y, **options)
    )


def remainder(x, y, **options):
    if np.result_type(x, y).kind != "f":
        return np.remainder(x, y, **options)
    return np.subtract(x, floor_divide(x, y) * y, **options)


def widened(function):
    """CuPy's `where`, and what is built on it, has no loop for bfloat16."""

    def call(*arguments, **options):
        result = function(*arguments, **options)
        return result.astype(np.float32) if result.dtype.kind == "V" else result

    return call


def where(condition, x, y):
    return apply_ufunc(require_array(condition)._buffer.gpu, widened(np.where), (condition, x, y))


def clip(a, a_min, a_max):
    gpu = require_array(a)._buffer.gpu
    _, arrays = _operands(bound for bound in (a_min, a_max) if bound is not None)
    bounds = [bound._values if type(bound) is ndarray else bound for bound in (a_min, a_max)]
    return launch(gpu, lambda: np.clip(a._values, *bounds), (a, *arrays))


def concatenate(gpu, tup, axis=0):
    arrays = [require_array(array) for array in tup]
    return launch(gpu, lambda: np.concatenate([array._values for array in arrays], axis), arrays)


def stack(gpu, tup, axis=0):
    arrays = [require_array(array) for array in tup]
    return launch(gpu, lambda: np.stack([array._values for array in arrays], axis), arrays)


# New arrays


def empty(gpu, shape, dtype=float, order="C"):
    with gpu.enter():
        array = allocate(gpu, np.empty(shape, dtype, order))
    bytes_of(array._values).fill(poison_for(array.dtype))
    return array


def full(gpu, shape, fill_value, dtype=None, order="C"):
    if dtype is None:
        dtype = fill_value.dtype if type(fill_value) is ndarray else np.asarray(fill_value).dtype
    array = empty(gpu, shape, dtype, order)
    copies.copyto(array, fill_value, "unsafe")
    return array


def zeros(gpu, shape, dtype=float, order="C"):
    return launch(gpu, lambda: np.zeros(shape, dtype, order), (), order="K")


def ones(gpu, shape, dtype=float, order="C"):
    return launch(gpu, lambda: np.ones(shape, dtype, order), (), order="K")


def arange(gpu, start, stop=None, step=1, dtype=None):
    return launch(gpu, lambda: np.arange(start, stop, step, dtype=dtype), ())


def empty_like(prototype, dtype=None, order="K"):
    gpu = require_array(prototype)._buffer.gpu
    with gpu.enter():
        array = allocate(gpu, np.empty_like(prototype._values, dtype, order))
    bytes_of(array._values).fill(poison_for(array.dtype))
    return array


def full_like(a, fill_value, dtype=None, order="K"):
    array = empty_like(a, dtype, order)
    copies.copyto(array, fill_value, "unsafe")
    return array


def zeros_like(a, dtype=None, order="K"):
    return full_like(a, 0, dtype, order)


def ones_like(a, dtype=None, order="K"):
    return full_like(a, 1, dtype, order)


# Views, which call no CUDA


def reshape(self, *shape):
    if not self._values.flags.c_contiguous:
        values = self._values.reshape(*shape)
        if np.may_share_memory(values, self._values):
            return view_of(self, values)
        return launch(self._buffer.gpu, lambda: values, (self,))
    return view_of(self, self._values.reshape(*shape))


def broadcast_to(array, shape):
    return view_of(array, np.broadcast_to(require_array(array)._values, shape))


def expand_dims(a, axis):
    return view_of(a, np.expand_dims(require_array(a)._values, axis))
