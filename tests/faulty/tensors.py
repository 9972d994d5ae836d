import numpy as np

from faulty.registry import fails
from plain import PlainTensor


class Box:
    def __init__(self, data):
        self.data = data


@fails("tensor.fill", "the tensor is filled with -2.5 values after the fill: expected view[0, 0] = -2.5")
class FillRebinds(PlainTensor):
    def tensor(self, array):
        return Box(np.array(array))

    def array(self, tensor):
        return tensor.data

    def view(self, tensor, index):
        return Box(tensor.data[index])

    def fill(self, tensor, value):
        tensor.data = np.full_like(tensor.data, value)


@fails("tensor.fill", "a tensor of bool is filled with True")
class FillsACopy(PlainTensor):
    def fill(self, tensor, value):
        tensor.copy().fill(value)


@fails("tensor.fill", "a tensor of int64 is filled with 9223372036854775806")
class FillsThroughADouble(PlainTensor):
    def fill(self, tensor, value):
        tensor[...] = np.array(float(value)).astype(tensor.dtype)


@fails("tensor.fill", "a tensor of float64 is filled with 0.333")
class FillsThroughASingle(PlainTensor):
    def fill(self, tensor, value):
        tensor[...] = np.float32(value) if isinstance(value, float) else value


@fails("tensor.fill", "a tensor of complex64")
class FillsTheRealPart(PlainTensor):
    def fill(self, tensor, value):
        tensor.real[...] = value


def _as_if_contiguous(tensor):
    return np.lib.stride_tricks.as_strided(tensor, (tensor.size,), (tensor.itemsize,))


@fails("tensor.fill", "[:, 2:3]; the view is filled with -2.5")
class FillIgnoresStrides(PlainTensor):
    def fill(self, tensor, value):
        _as_if_contiguous(tensor)[...] = value


@fails("tensor.fill", "[:, 2:3]; the view is filled with 0.0")
class ZeroesByMemset(PlainTensor):
    def fill(self, tensor, value):
        (_as_if_contiguous(tensor) if value == 0 else tensor)[...] = value


@fails("tensor.fill", "[1:3, :]; the view is filled")
class FillsTheWholeStorage(PlainTensor):
    def fill(self, tensor, value):
        (tensor if tensor.base is None else tensor.base)[...] = value


@fails("tensor.fill", "a 0-d tensor is filled")
class FillsRowByRow(PlainTensor):
    def fill(self, tensor, value):
        tensor[:] = value


@fails("tensor.async-copy", "offsets [6], counts [6]")
class IgnoresOffsets(PlainTensor):
    def copy(self, source, buffer, offsets, counts):
        buffer[: len(source)] = source


@fails("tensor.async-copy", "offsets [1, 7], counts [4, 2]")
class RereadsTheFirstRows(PlainTensor):
    def copy(self, source, buffer, offsets, counts):
        for offset, count in zip(offsets, counts, strict=True):
            self.write(buffer, offset, source[:count])


@fails("tensor.async-copy", "offsets [9, 0, 5, 4]")
class SortsItsRuns(PlainTensor):
    def copy(self, source, buffer, offsets, counts):
        super().copy(source, buffer, *zip(*sorted(zip(offsets, counts, strict=True)), strict=True))


@fails("tensor.async-copy", "expected row 6[0] = -19.0; actual: row 6[0] = 0.0")
class ClearsOtherRows(PlainTensor):
    def copy(self, source, buffer, offsets, counts):
        buffer[...] = 0
        super().copy(source, buffer, offsets, counts)


@fails("tensor.async-copy", "float16[6, 3]")
class CopiesFourBytesAnElement(PlainTensor):
    def write(self, buffer, offset, rows):
        start, data = 4 * offset * buffer[0].size, rows.tobytes()
        memoryview(buffer).cast("B")[start : start + len(data)] = data


@fails("tensor.async-copy", "the source after the copy")
class MovesTheRows(PlainTensor):
    def write(self, buffer, offset, rows):
        super().write(buffer, offset, rows)
        rows[...] = 0


@fails("tensor.async-copy", "expected row 0[0] = 1.0; actual: row 0[0] = -1.0")
class WaitsOnAnotherStream(PlainTensor):
    """The copy is complete only once some tensor is read, which waits for the whole device."""

    def wait(self, copy):
        pass

    def array(self, tensor):
        super().wait(None)
        return super().array(tensor)


@fails("tensor.async-copy", "two copies into one buffer")
class KeepsOneCopyPending(PlainTensor):
    def start_copy(self, *copy):
        self.queue = [copy]


@fails("tensor.async-copy", "filled just before the copy")
class OvertakesEarlierWork(PlainTensor):
    """Fills are queued on a stream that the copy does not wait for."""

    fills = ()

    def fill(self, tensor, value):
        self.fills += ((tensor, value),)

    def array(self, tensor):
        for filled, value in self.fills:
            filled[...] = value
        return super().array(tensor)


class _Overlooks(PlainTensor):
    """It skips one check, and writes what fits."""

    def flaws(self, *copy):
        return super().flaws(*copy) | {self.overlooked: False}

    def write(self, buffer, offset, rows):
        for index, row in enumerate(rows, offset):
            if index < len(buffer):
                buffer[index] = np.resize(row, buffer.shape[1:])


@fails("tensor.async-copy", "a run ends past the buffer")
class CutsALongRun(_Overlooks):
    overlooked = "end"


@fails("tensor.async-copy", "a run begins before the buffer")
class WrapsANegativeOffset(_Overlooks):
    overlooked = "negative offset"


@fails("tensor.async-copy", "a count is negative")
class AcceptsANegativeCount(_Overlooks):
    overlooked = "negative count"


@fails("tensor.async-copy", "more rows than the source has")
class RunsOutOfRows(_Overlooks):
    overlooked = "total"


@fails("tensor.async-copy", "more offsets than counts")
class DropsSpareOffsets(_Overlooks):
    overlooked = "lengths"


@fails("tensor.async-copy", "a buffer with rows of 4")
class IgnoresTheWidth(_Overlooks):
    overlooked = "width"
