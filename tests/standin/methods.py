"""The device array's operators and methods."""

import sys
import weakref

import numpy as np

from standin import compute, copies, indexing, real
from standin.array import launch, ndarray, view_of

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": compute.floor_divide,
    "mod": compute.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}

# The GPUs whose arrays were pickled, so that this process and its forks unpickle onto the same one.
_pickled_from = weakref.WeakValueDictionary()


def _comparable(operand):
    # NumPy turns a scalar on the left of a comparison into a 0-d array, so CuPy accepts those here.
    return operand.item() if isinstance(operand, np.ndarray) and operand.ndim == 0 else operand


def _operators(name, ufunc):
    return {
        f"__{name}__": lambda x, y: compute.apply_ufunc(x._buffer.gpu, ufunc, (x, y)),
        f"__r{name}__": lambda x, y: compute.apply_ufunc(x._buffer.gpu, ufunc, (y, x)),
        f"__i{name}__": lambda x, y: compute.apply_ufunc(x._buffer.gpu, ufunc, (x, y), x),
    }


def _comparison(ufunc):
    def compare(x, y):
        if y is None and ufunc in (np.equal, np.not_equal):
            return compute.full(x._buffer.gpu, x.shape, ufunc is np.not_equal)
        return compute.apply_ufunc(x._buffer.gpu, ufunc, (x, _comparable(y)))

    return compare


def _unary(ufunc):
    return lambda x: compute.apply_ufunc(x._buffer.gpu, ufunc, (x,))


def _array_ufunc(self, ufunc, method, *inputs, **options):
    function = getattr(self._buffer.gpu.cupy, ufunc.__name__, None)
    if function is None or method != "__call__":
        return NotImplemented
    if "out" in options:
        (options["out"],) = options["out"]
    return function(*(map(_comparable, inputs) if ufunc in _COMPARISONS.values() else inputs), **options)


def _array_function(self, func, types, args, kwargs):
    function = getattr(self._buffer.gpu.cupy, func.__name__, None)
    return NotImplemented if function is None or func.__module__ != "numpy" else function(*args, **kwargs)


def _item(self):
    if self.size != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    return self.get().item()


def _bool(self):
    if self.size != 1:
        raise ValueError("The truth value of an array with other than one element is ambiguous")
    return bool(self.get())


def _iter(self):
    if not self.ndim:
        raise TypeError("iteration over a 0-d array")
    return (self[row] for row in range(len(self)))


def _reduce(self):
    gpu = self._buffer.gpu
    _pickled_from[id(gpu)] = gpu
    return _unpickle, (id(gpu), self.get(order="A"))


def _unpickle(gpu_id, host):
    return copies.array(_pickled_from.get(gpu_id) or sys.modules["cupy"]._gpu, host)


def _view(self, dtype=None):
    return view_of(self, self._values.view() if dtype is None else self._values.view(dtype))


def add_methods():
    methods = {
        "__array_function__": _array_function,
        "__array_ufunc__": _array_ufunc,
        "__bool__": _bool,
        "__complex__": lambda self: complex(self.get()),
        "__copy__": copies.copy,
        "__deepcopy__": lambda self, memo: self.copy(),
        "__float__": lambda self: float(self.get()),
        "__format__": lambda self, spec: format(self.get(), spec),
        "__getitem__": indexing.getitem,
        "__int__": lambda self: int(self.get()),
        "__iter__": _iter,
        "__matmul__": compute.matmul,
        "__reduce__": _reduce,
        "__repr__": lambda self: repr(self.get()),
        "__setitem__": indexing.setitem,
        "__str__": lambda self: str(self.get()),
        "T": property(lambda self: view_of(self, self._values.T)),
        "argsort": lambda self, axis=-1: compute.argsort(self, axis),
        "astype": copies.astype,
        "clip": lambda self, min=None, max=None: compute.clip(self, min, max),
        "copy": copies.copy,
        "fill": copies.fill,
        "flatten": lambda self: launch(self._buffer.gpu, self._values.flatten, (self,)),
        "get": copies.get,
        "item": _item,
        "nonzero": lambda self: indexing.nonzero(self),
        "ravel": lambda self: compute.reshape(self, -1),
        "reshape": compute.reshape,
        "set": copies.set_,
        "squeeze": lambda self, axis=None: view_of(self, self._values.squeeze(axis)),
        "swapaxes": lambda self, axis1, axis2: view_of(self, self._values.swapaxes(axis1, axis2)),
        "take": lambda self, indices, axis=None: indexing.take(self, indices, axis),
        "tobytes": lambda self: self.get().tobytes(),
        "tolist": lambda self: self.get().tolist(),
        "transpose": lambda self, *axes: view_of(self, self._values.transpose(*axes)),
        "view": _view,
    }
    for name, ufunc in _ARITHMETIC.items():
        methods |= _operators(name, ufunc)
    methods |= {f"__{name}__": _comparison(ufunc) for name, ufunc in _COMPARISONS.items()}
    methods |= {f"__{name}__": _unary(ufunc) for name, ufunc in _UNARY.items()}
    for name, options in compute.REDUCTIONS.items():
        methods[name] = compute.forward(getattr(real.cupy.ndarray, name), options, getattr(np.ndarray, name))
    for name, method in methods.items():
        setattr(ndarray, name, method)
