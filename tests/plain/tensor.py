"""NumPy arrays as tensors, and a copy that is only made when it is waited for."""

import numpy as np

from trainconform.backend import TensorPart


class PlainTensor(TensorPart):
    dtypes = ("bool", "uint8", "int64", "uint64", "bfloat16", "float16", "float32", "float64", "complex64")

    def __init__(self):
        self.queue = []

    def tensor(self, array):
        return np.array(array)

    array = host_buffer = tensor

    def fill(self, tensor, value):
        tensor[...] = value

    def view(self, tensor, index):
        return tensor[index]

    def peek(self, buffer):
        return buffer

    def start_copy(self, source, buffer, offsets, counts):
        self.queue.append((source, buffer, offsets, counts))

    def wait(self, copy):
        while self.queue:
            self.copy(*self.queue.pop(0))

    def copy(self, source, buffer, offsets, counts):
        self.check(source, buffer, offsets, counts)
        first = 0
        for offset, count in zip(offsets, counts, strict=False):
            self.write(buffer, offset, source[first : first + count])
            first += count

    def write(self, buffer, offset, rows):
        buffer[offset : offset + len(rows)] = rows

    def flaws(self, source, buffer, offsets, counts):
        return {
            "lengths": len(offsets) != len(counts),
            "width": source.shape[1:] != buffer.shape[1:],
            "total": sum(counts) > len(source),
            "negative offset": min(offsets) < 0,
            "negative count": min(counts) < 0,
            "end": max(map(sum, zip(offsets, counts, strict=False))) > len(buffer),
        }

    def check(self, *copy):
        if found := [flaw for flaw, is_there in self.flaws(*copy).items() if is_there]:
            raise IndexError(f"bad ranges: {found}")
