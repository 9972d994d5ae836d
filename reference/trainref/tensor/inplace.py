"""Changing a tensor in place. The change is seen through every view, and autograd does not record it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainref.device import device_of
from trainref.ops.layout import ASSIGN
from trainref.tensor import capturing, creation, dispatch, layout, placement
from trainref.tensor.core import Operand, Tensor, tick
from trainref.tensor.promotion import as_tensor
from trainref.tensor.sym_int import SymInt


def set_value(x: Tensor, value: Tensor | NDArray[Any]) -> None:
    """Copy in a tensor or array of the same shape and dtype."""
    source = as_tensor(value, beside=x)
    if source.shape != x.shape or source.dtype != x.dtype:
        raise ValueError(f"the value is {source.dtype}{source.shape}; expected {x.dtype}{x.shape}")
    x[...] = source.detach()


def set_item(x: Tensor, key: Any, value: Operand) -> None:
    parts, indices = layout.parse_key(key, x)
    if isinstance(value, Tensor):
        value = placement.at(value.astype(x.dtype), device_of(x.array).place)  # a copy: it may overlap
    elif not isinstance(value, int | float | SymInt) or isinstance(value, np.generic):
        value = creation.to_tensor(value, x.dtype, device_of(x.array).place)
    dispatch.apply(ASSIGN, x, value, *indices, key=parts)


def mark_written(x: Tensor) -> None:
    """Note that `array` was changed in place, so that a stale graph refuses to run backward."""
    if (recorder := capturing.current.recorder) is not None and not recorder.is_building:
        capturing.refuse("loading a state")
    x.last_write[0] = tick()
