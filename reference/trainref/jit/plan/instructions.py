"""What a plan is made of: buffers, views of them, and instructions that read and write views."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from trainref.device import DType
from trainref.device.base import HostArray


@dataclass(eq=False)
class Buffer:
    """Memory in the workspace, unless it is a `constant`, or that of the tensor with the number `given`."""

    nbytes: int
    constant: HostArray | None = None
    given: int | None = None

    @property
    def is_in_workspace(self) -> bool:
        return self.constant is None and self.given is None


class View(NamedTuple):
    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def fills_buffer(self) -> bool:
        is_forwards = min(self.strides, default=0) >= 0
        return not self.offset and is_forwards and self.size * self.dtype.itemsize == self.buffer.nbytes


class Style(Enum):
    """How a `Call`'s function gives its result."""

    OUT = auto()  # function(*arguments, out=output)
    LOOP = auto()  # function((output, *arguments))
    RETURN = auto()  # it returns a new array
    EFFECT = auto()  # it has none, but may raise, or write to an argument


@dataclass(eq=False)
class Call:
    """Arguments are views or plain values. `operation` is the name in `chains`, if a chain could do it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    output: View | None
    style: Style
    operation: str | None = None
    # A draw is made even if nothing reads it.
    is_required: bool = False

    def reads(self) -> Iterator[View]:
        return (each for each in self.arguments if isinstance(each, View))

    def writes(self) -> Iterator[View]:
        return iter(() if self.output is None else (self.output,))


class Access(NamedTuple):
    """Where a chain finds its elements in a buffer. `axes` are as in `chains.Link`."""

    buffer: Buffer
    offset: int
    axes: tuple[tuple[int, int], ...]
    dtype: DType

    @property
    def is_contiguous(self) -> bool:
        return len(self.axes) == 1 and self.axes[0][1] == self.dtype.itemsize


class ChainLink(NamedTuple):
    operation: str
    operands: tuple[int, ...] = ()
    access: Access | None = None


@dataclass(eq=False)
class Chain:
    """Element-wise calls that run as one."""

    dtype: DType
    size: int
    links: list[ChainLink]

    def reads(self) -> Iterator[Access]:
        return (link.access for link in self.links if link.access and not link.operands)

    def writes(self) -> Iterator[Access]:
        return (link.access for link in self.links if link.access and link.operands)


@dataclass(eq=False)
class Export:
    """Hands arrays to the caller, in new memory. A gradient is for the given tensor with this `number`."""

    views: list[View]
    number: int = -1
    # If set, this call makes the one array in new memory, which saves a copy.
    maker: Call | None = None

    def reads(self) -> Iterator[View]:
        return iter(self.views) if self.maker is None else self.maker.reads()

    def writes(self) -> Iterator[View]:
        return iter(())


Instruction: TypeAlias = Call | Chain | Export
