"""The checks and the copy that loading a layer and loading an optimizer share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainref.device import Array, DType
from trainref.tensor.core import Tensor


def mismatch(value: Any, shape: Sequence[int], dtype: DType) -> str | None:
    """Say why `value` cannot be loaded into a tensor of this shape and dtype, or None if it can."""
    expected = f"expected shape {list(shape)} and dtype {dtype}"
    if not isinstance(value, Tensor | np.ndarray | np.generic):
        return f"found {type(value).__name__}, not a tensor or array; {expected}"
    if list(value.shape) != list(shape) or value.dtype.type != dtype.type:
        return f"found shape {list(value.shape)} and dtype {value.dtype}; {expected}"
    return None


def raise_mismatches(problems: Sequence[str], what: str) -> None:
    """Raise one error that lists all `problems`, if there are any."""
    if problems:
        raise ValueError("\n  ".join([f"the state does not fit {what}, so nothing was loaded:", *problems]))


def array_of(value: Any) -> Array:
    """Return a tensor's array, or a host value as an array."""
    return value.array if isinstance(value, Tensor) else np.asarray(value)
