"""The loops of cpu_kernels.cpp, which were compiled at installation if there was a compiler."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from trainref.device.base import Array

_LOOPS = (
    *("adam", "adam_for_all", "adam_float16", "adam_bfloat16", "sgd_float16", "sgd_bfloat16"),
    *("chain", "relu", "relu_gradient", "dropout", "scatter_add", "are_allowed"),
    *(
        "plus_row",
        "times_row",
        "minus_row_maxima",
        "row_sums",
        "column_sums",
        "over_row_sums",
        "softmax_gradient",
    ),
    *("standardize", "standardize_gradient", "layer_norm", "layer_norm_gradients"),
    *("mean_of_losses", "cross_entropy_gradient", "sum_of_squares"),
)


@functools.cache
def library() -> SimpleNamespace | None:
    """The loops by name. Each takes one tuple, and returns whether it fitted."""
    try:
        loaded = ctypes.PyDLL(str(Path(__file__).with_name("libcpu_kernels.so")))
        makers = {name: getattr(loaded, f"builtin_{name}") for name in _LOOPS}
    except (OSError, AttributeError):  # an editable install may have one from an older source
        return None
    for maker in makers.values():
        maker.restype = ctypes.py_object
    return SimpleNamespace(**{name: maker() for name, maker in makers.items()})


class Placeholder:
    """Stands for a CPU array while graph mode makes a plan. It notes what is done to it."""

    def note_loop(self, loop: "Loop", arguments: tuple[Any, ...]) -> Array:
        raise NotImplementedError

    def note_check(self, check: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        """Have each run call `check`, which may raise."""
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class Loop:
    """A function of arrays on any device, with a compiled loop that gives the bits of its `definition`.

    The loop takes contiguous float32 and float64 arrays on the CPU. Whether it fits depends on no values.
    """

    name: str
    definition: Callable[..., Array]
    # The axes of the first argument that the result has.
    axes: slice = field(default_factory=lambda: slice(None))
    # Whether a plan can do better by fusing the definition with its neighbours.
    is_elementwise: bool = False

    def __call__(self, *arguments: Any, overwrite: bool = False) -> Array:
        """With `overwrite`, the first argument's memory may be used for the result."""
        if type(arguments[0]) is np.ndarray and (result := self.compiled(arguments, overwrite)) is not None:
            return result
        if not self.is_elementwise:
            for argument in arguments:
                if isinstance(argument, Placeholder):
                    return argument.note_loop(self, arguments)
        return self.definition(*arguments)

    def compiled(self, arguments: tuple[Any, ...], overwrite: bool = False) -> Array | None:
        """Return the compiled loop's result, or None if there is no loop that fits."""
        if (loops := library()) is None:
            return None
        first = arguments[0]
        result = first if overwrite else np.empty(first.shape[self.axes], first.dtype)
        return result if getattr(loops, self.name)((result, *arguments)) else None
