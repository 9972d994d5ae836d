"""Gives each buffer its place in a workspace. Buffers that are never needed together share one."""

import bisect
from collections.abc import Collection, Sequence

from trainref.jit.plan.instructions import Buffer, Chain, Instruction

ALIGNMENT = 64


class Layout:
    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}
        self.nbytes = 0
        self._sizes: dict[int, int] = {}  # of the blocks, by offset
        # The offsets of free blocks, by size. Of equal ones the first was freed last, and is still cached.
        self._free: list[int] = []

    def add(
        self, filled: Sequence[Buffer], instructions: Sequence[Instruction], kept: Collection[Buffer]
    ) -> None:
        """Place a pass. `filled` are written before it starts, and `kept` stay as they are after it."""
        last_use = {
            each.buffer: instruction
            for instruction in instructions
            for each in (*instruction.reads(), *instruction.writes())
        }
        for buffer in filled:
            self._place(buffer)
        for instruction in instructions:
            used = dict.fromkeys(each.buffer for each in (*instruction.reads(), *instruction.writes()))
            dying = [
                each
                for each in used
                if each.is_in_workspace and last_use[each] is instruction and each not in kept
            ]
            if isinstance(instruction, Chain):
                self._overwrite(instruction, dying)
            for each in instruction.writes():
                self._place(each.buffer)
            for buffer in dying:
                bisect.insort_left(self._free, self.offsets[buffer], key=self._sizes.__getitem__)

    def _overwrite(self, chain: Chain, dying: list[Buffer]) -> None:
        """Put the last result over an input that is read in the same order, and not needed again."""
        result = chain.links[-1].access
        if result is None or result.buffer in self.offsets or not result.is_contiguous:
            return
        if sum(each.buffer is result.buffer for each in chain.writes()) > 1:
            return
        for buffer in dying:
            reads = {each for each in chain.reads() if each.buffer is buffer}
            if buffer.nbytes == result.buffer.nbytes and reads == {result._replace(buffer=buffer)}:
                self.offsets[result.buffer] = self.offsets[buffer]
                dying.remove(buffer)
                return

    def _place(self, buffer: Buffer) -> None:
        if buffer in self.offsets:
            return
        # There is always a gap: some of NumPy's vectorized loops take adjacent arrays for overlapping.
        size = (buffer.nbytes // ALIGNMENT + 1) * ALIGNMENT
        at = bisect.bisect_left(self._free, size, key=self._sizes.__getitem__)
        if at < len(self._free) and self._sizes[self._free[at]] <= 4 * size:
            self.offsets[buffer] = self._free.pop(at)
        else:
            self.offsets[buffer], self._sizes[self.nbytes] = self.nbytes, size
            self.nbytes += size
