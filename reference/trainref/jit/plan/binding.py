"""Turns instructions into calls that take no arguments, on the memory of one workspace."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trainref.device import chains
from trainref.device.base import HostArray
from trainref.jit.plan.instructions import Buffer, Call, Chain, ChainLink, Export, Instruction, Style, View


class Stage(NamedTuple):
    """Calls, and then the export that they lead to."""

    calls: list[Callable[[], object]]
    export: Callable[[], list[HostArray]]
    number: int


class Binder:
    """It keeps alive what its chains point to. Each run fills `feeds` with weak references."""

    def __init__(
        self,
        memory: HostArray,
        offsets: Mapping[Buffer, int],
        feeds: Sequence[View],
        state: Sequence[HostArray],
    ) -> None:
        self._memory, self._offsets, self._feed_views, self._state = memory, offsets, feeds, state
        self.feeds: list[Callable[[], Any]] = []

    def stages(self, instructions: Sequence[Instruction]) -> list[Stage]:
        stages: list[Stage] = []
        calls: list[Callable[[], object]] = []
        for each in instructions:
            if isinstance(each, Export):
                stages.append(Stage(calls, self._export(each), each.number))
                calls = []
            else:
                calls.append(self._chain(each) if isinstance(each, Chain) else self._call(each))
        return stages

    def array(self, view: View) -> HostArray:
        return view_of(self._memory_of(view.buffer), view)

    def _memory_of(self, buffer: Buffer) -> Any:
        if buffer.is_in_workspace:
            return self._memory[self._offsets[buffer] :][: buffer.nbytes]
        if (number := buffer.given) is None:
            return buffer.constant
        count = len(self._feed_views)
        return self.feeds[number]() if number < count else self._state[number - count]

    def _bound(self, call: Call) -> tuple[Callable[..., Any], list[Any]]:
        """The call's function and arguments. If it reads a feed in place, the function finds them."""
        arguments: list[Any] = []
        late: list[tuple[int, int, Callable[[HostArray], HostArray]]] = []
        for position, each in enumerate(call.arguments):
            if (
                isinstance(each, View)
                and each.buffer.given is not None
                and each.buffer.given < len(self._feed_views)
            ):
                late.append((position, each.buffer.given, _viewer(each, self._feed_views[each.buffer.given])))
                arguments.append(None)
            else:
                arguments.append(self.array(each) if isinstance(each, View) else each)
        return (
            (partial(_with_feeds, call.function, arguments, late, self.feeds), [])
            if late
            else (call.function, arguments)
        )

    def _call(self, call: Call) -> Callable[[], object]:
        function, arguments = self._bound(call)
        if call.output is None:
            return partial(function, *arguments)
        output = self.array(call.output)
        if call.style is Style.OUT:
            return partial(function, *arguments, out=output)
        if call.style is Style.LOOP:
            return partial(function, (output, *arguments))
        return lambda: output.__setitem__(..., function(*arguments))

    def _chain(self, chain: Chain) -> Callable[[], object]:
        return chains.chain(chain.dtype, chain.size, [*map(self._link, chain.links)])

    def _link(self, link: ChainLink) -> chains.Link:
        if (access := link.access) is None:
            return chains.Link(link.operation, link.operands)
        is_direct = access.is_contiguous and access.dtype.kind != "b" and link.operation != "store"
        address = self._memory_of(access.buffer).ctypes.data + access.offset
        return chains.Link(link.operation, link.operands, address, () if is_direct else access.axes)

    def _export(self, export: Export) -> Callable[[], list[HostArray]]:
        if export.maker is not None:
            return partial(_made, export.maker.style, *self._bound(export.maker), export.views[0])
        sources = [self.array(view) for view in export.views]
        if len(sources) == 1 and export.views[0].fills_buffer:
            return partial(_copy, export.views[0], sources[0])
        return partial(_copies, export.views, sources)


def view_of(memory: HostArray, view: View) -> HostArray:
    # bfloat16 cannot be exported as a buffer.
    return np.ndarray(view.shape, view.dtype, memory.reshape(-1).view(np.uint8), view.offset, view.strides)


def _viewer(view: View, feed: View) -> Callable[[HostArray], HostArray]:
    if view == feed:
        return np.asarray
    if view == feed._replace(shape=feed.shape[::-1], strides=feed.strides[::-1]):
        return np.ndarray.transpose
    return partial(view_of, view=view)


def _with_feeds(
    function: Callable[..., Any],
    arguments: list[Any],
    late: list[tuple[int, int, Callable[[HostArray], HostArray]]],
    feeds: list[Callable[[], Any]],
    **out: HostArray,
) -> Any:
    arguments = arguments.copy()
    for position, number, viewer in late:
        arguments[position] = viewer(feeds[number]())
    return function(*arguments, **out)


def _made(style: Style, function: Callable[..., Any], arguments: list[Any], view: View) -> list[HostArray]:
    if style is Style.RETURN:
        return [np.asarray(function(*arguments))]
    result: HostArray = np.ndarray(view.shape, view.dtype, None, 0, view.strides)
    if style is Style.OUT:
        function(*arguments, out=result)
    else:
        function((result, *arguments))
    return [result]


def _copy(view: View, source: HostArray) -> list[HostArray]:
    result: HostArray = np.ndarray(view.shape, view.dtype, None, 0, view.strides)
    result[...] = source
    return [result]


def _copies(views: list[View], sources: list[HostArray]) -> list[HostArray]:
    """Views of one buffer stay views of one memory."""
    memories = {buffer: np.empty(buffer.nbytes, np.uint8) for buffer in {view.buffer for view in views}}
    results = [view_of(memories[view.buffer], view) for view in views]
    for result, source in zip(results, sources, strict=True):
        result[...] = source
    return results
