"""A program's passes as instructions, with a place in the workspace for each buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trainref.device import Array
from trainref.device.base import HostArray
from trainref.jit.array_program import ArrayProgram
from trainref.jit.plan.fusion import optimized
from trainref.jit.plan.instructions import Buffer, Call, Export, Style, View
from trainref.jit.plan.memory import Layout
from trainref.jit.plan.placeholders import Traced, views_of
from trainref.jit.plan.tracing import Pass, Trace

# Up to this size, a copy is quicker than pointing each call at the new array.
_SMALL_FEED_BYTES = 16 << 10


class Plan:
    """For arrays with these strides. The first `feeds` differ in each run; the others are the state.

    `backward` is for gradients of the outputs with the numbers `seeded`. If an optimizer steps on the output
    `loss`, `summed` leaves the gradients in the workspace for it.
    """

    def __init__(
        self,
        program: ArrayProgram,
        arrays: Sequence[HostArray],
        feeds: int,
        seeded: list[int],
        loss: int | None,
    ) -> None:
        self.program, self.feed_count, self.seeded = program, feeds, seeded
        self.strides = [array.strides for array in arrays]
        with np.errstate(all="ignore"):
            trace = Trace(program, arrays, feeds)
            backward = trace.backward(seeded)
            of_all = backward if seeded == program.differentiable else trace.backward(program.differentiable)
            summed = Pass([], [], {}) if loss is None else trace.summed_backward(loss)
        # The sums of a half-precision weight's gradients, and a feed's, are left to the engine.
        if any(number < feeds or view.dtype.itemsize == 2 for number, view in summed.totals.items()):
            summed = Pass([], [], {})
        self.values: tuple[Any, ...] = views_of(tuple(trace.values))
        of_values = {each.view.buffer for each in trace.values if isinstance(each, Traced)}
        of_forward = of_values.union(view.buffer for each in trace.forward for view in each.writes())
        # What a backward pass from any outputs reads. It stays as it is, for `retain_graph`.
        instructions = [*of_all.instructions, *backward.instructions, *summed.instructions]
        self.saved = of_forward & {view.buffer for each in instructions for view in each.reads()}
        self.saved |= of_values & trace.reread

        # An output may be a view of a feed or of the state, and then the caller gets just that.
        given = {view.buffer: number for number, view in enumerate(self.values[: program.given])}
        outputs = {number: self.values[number] for number in program.outputs}
        self.views_of_given = [
            (at, given[view.buffer], view) for at, view in outputs.items() if view.buffer in given
        ]
        self.exported = [number for number, view in outputs.items() if view.buffer not in given]
        export = Export([outputs[number] for number in self.exported])

        self.forward = optimized([*trace.forward, export], self.saved)
        self.seeds, self.backward = backward.seeds, optimized(backward.instructions, ())
        self.loss_seeds, self.totals = summed.seeds, summed.totals
        kept = {view.buffer for view in self.totals.values()}
        self.summed = optimized(summed.instructions, kept)
        self.copied_feeds = self._place_feeds()

        self.layout = Layout()
        self.layout.add([view.buffer for view in self.copied_feeds.values()], self.forward, self.saved)
        self.layout.add([view.buffer for view in self.seeds], self.backward, self.saved)
        self.layout.add([view.buffer for view in self.loss_seeds], self.summed, self.saved | kept)

    def _place_feeds(self) -> dict[int, View]:
        """Return the feeds to copy in: small ones, and those that compiled code reads at a fixed address."""
        pinned: set[Buffer] = set()
        for each in (*self.forward, *self.backward, *self.summed):
            call = each.maker if isinstance(each, Export) else each
            if not isinstance(call, Call) or call.style is Style.LOOP:
                pinned.update(view.buffer for view in each.reads())
        copied = {}
        for number, view in enumerate(self.values[: self.feed_count]):
            if view.buffer in pinned or view.buffer.nbytes <= _SMALL_FEED_BYTES:
                copied[number] = view
            else:
                view.buffer.given = number
        return copied


def is_plannable(arrays: Sequence[Array]) -> bool:
    return all(type(each) is np.ndarray and each.flags.c_contiguous and each.flags.aligned for each in arrays)
