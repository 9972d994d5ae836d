"""A small training runtime on NumPy and CuPy, with Paddle's names."""

import importlib
from typing import TYPE_CHECKING, Any

from trainref import autograd, device
from trainref.device import CPUPlace, CUDAPinnedPlace, CUDAPlace, get_device, set_device
from trainref.device.dtypes import float16, float32, float64, int32, int64
from trainref.rng import get_rng_state, seed, set_rng_state
from trainref.tensor import Tensor, is_grad_enabled, no_grad, to_tensor
from trainref.tensor.arithmetic import (
    abs,
    cast,
    clip,
    cos,
    exp,
    log,
    masked_fill,
    matmul,
    maximum,
    minimum,
    pow,
    sin,
    sqrt,
    square,
    tanh,
    where,
)
from trainref.tensor.creation import arange, full, ones, ones_like, rand, randint, randn, zeros, zeros_like
from trainref.tensor.layout import (
    concat,
    expand,
    flatten,
    reshape,
    split,
    squeeze,
    stack,
    transpose,
    tril,
    triu,
    unsqueeze,
)
from trainref.tensor.placement import async_write
from trainref.tensor.reduction import all, any, argmax, argmin, max, mean, min, sum

if TYPE_CHECKING:
    from trainref import amp, autotune, distributed, io, jit, nn, onnx, optimizer, static, text, training
    from trainref.distributed import DataParallel
    from trainref.serialization import load, save

__all__ = [
    "CPUPlace",
    "CUDAPinnedPlace",
    "CUDAPlace",
    "DataParallel",
    "Tensor",
    "abs",
    "all",
    "amp",
    "any",
    "arange",
    "argmax",
    "argmin",
    "async_write",
    "autograd",
    "autotune",
    "cast",
    "clip",
    "concat",
    "cos",
    "device",
    "distributed",
    "exp",
    "expand",
    "flatten",
    "float16",
    "float32",
    "float64",
    "full",
    "get_device",
    "get_rng_state",
    "int32",
    "int64",
    "io",
    "is_grad_enabled",
    "jit",
    "load",
    "log",
    "masked_fill",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "nn",
    "no_grad",
    "ones",
    "ones_like",
    "onnx",
    "optimizer",
    "pow",
    "rand",
    "randint",
    "randn",
    "reshape",
    "save",
    "seed",
    "set_device",
    "set_rng_state",
    "sin",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "static",
    "sum",
    "tanh",
    "text",
    "to_tensor",
    "training",
    "transpose",
    "tril",
    "triu",
    "unsqueeze",
    "where",
    "zeros",
    "zeros_like",
]

# These and the subpackages are imported at first use, which keeps `import trainref` cheap.
_LAZY_NAMES = {"DataParallel": "distributed", "load": "serialization", "save": "serialization"}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name in _LAZY_NAMES:
            return getattr(importlib.import_module(f"trainref.{_LAZY_NAMES[name]}"), name)
        if name in __all__:
            return importlib.import_module(f"trainref.{name}")
        raise AttributeError(f"module 'trainref' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
