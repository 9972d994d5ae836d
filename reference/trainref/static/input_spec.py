"""The description of a program's input."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from trainref.arguments import check_name
from trainref.device import Array, Device, DTypeLike, as_dtype
from trainref.static.program import Shape


class InputSpec:
    """A shape, a dtype and perhaps a name. A size of None or -1 is dynamic: any size fits it."""

    def __init__(
        self, shape: Sequence[int | None], dtype: DTypeLike = "float32", name: str | None = None
    ) -> None:
        try:
            self.shape: Shape = tuple(
                None if size in (None, -1) else operator.index(size or 0) for size in shape
            )
        except TypeError:
            raise TypeError(f"a shape is a list of integers and None, found {shape!r}") from None
        if any(size is not None and size < 0 for size in self.shape):
            raise ValueError(f"a size is None, -1, or 0 or more; found the shape {list(shape)}")
        if name is not None:
            check_name("an input's name", name)
        self.dtype = as_dtype(dtype)
        self.name = name

    def __repr__(self) -> str:
        return f"InputSpec({list(self.shape)}, {self.dtype.name!r}, {self.name!r})"


def example_of(spec: InputSpec, device: Device, dynamic_sizes: tuple[int, int] = (2, 3)) -> Array:
    """Return zeros, which are valid ids. `dynamic_sizes` has the size for axis 0, and for other axes."""
    sizes = [dynamic_sizes[axis > 0] if size is None else size for axis, size in enumerate(spec.shape)]
    return device.xp.zeros(sizes, spec.dtype)
