"""`RawModule`: CUDA source that runs on the CPU through the shim."""

import operator
import sys
from math import prod

import numpy as np

from standin.array import MemoryPointer, ndarray
from standin.host_memory import PinnedBlock

_POINTER_BYTES = 8
_MAX_THREADS = 1024
_MAX_BLOCK = (1024, 1024, 64)
_MAX_GRID = (2**31 - 1, 65_535, 65_535)
_SCALAR_TYPES = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class RawModule:
    __slots__ = ("_library", "code", "options")

    def __init__(self, code=None, *, options=()):
        if not isinstance(code, str) or not isinstance(options, tuple):
            raise TypeError("RawModule takes its code as a str and its options as a tuple")
        self.code = code
        self.options = options
        self._library = None

    def compile(self):
        import shim

        with self._gpu.enter():
            if self._library is None:
                self._library = shim.build(self.code)

    def get_function(self, name):
        self.compile()
        return RawKernel(self._gpu, self._library, name)


class RawKernel:
    __slots__ = ("_gpu", "_library", "_sizes", "name")

    def __init__(self, gpu, library, name):
        self._gpu = gpu
        self._library = library
        self._sizes = list(library.parameter_sizes(name))
        self.name = name

    def __call__(self, grid, block, args):
        gpu = self._gpu
        with gpu.enter():
            grid, block = _dimensions(grid), _dimensions(block)
            if prod(block) > _MAX_THREADS or any(map(operator.gt, grid + block, _MAX_GRID + _MAX_BLOCK)):
                gpu.fail(f"{self.name} cannot be launched with the grid {grid} and the block {block}")
            arguments = [bytearray(_as_bytes(argument)) for argument in args]
            sizes = [len(argument) for argument in arguments]
            if sizes != self._sizes:
                gpu.fail(f"{self.name} takes arguments of {self._sizes} bytes, and was given {sizes}")

            timeline = gpu.queue()
            buffers, pinned = self._follow_pointers(arguments)
            for buffer in buffers:
                buffer.touch(timeline, 0, buffer.nbytes, True)
            gpu.launches += 1
            gpu.launches_by_kernel[self.name] += 1
            self._library.launch(self.name, grid, block, list(map(bytes, arguments)), gpu.reverse_threads)
            for memory, (before, after) in pinned.items():
                gpu.in_flight.write_from_kernel(timeline, memory, before, after)

    def _follow_pointers(self, arguments):
        """Find the memory that the arguments point into, and point them at copies of what is pinned."""
        gpu = self._gpu
        buffers, pinned = set(), {}
        for argument in arguments:
            words = memoryview(argument)[: len(argument) // _POINTER_BYTES * _POINTER_BYTES].cast("Q")
            for position, word in enumerate(words):
                reference = word and gpu.addresses.find(word)
                if not reference:
                    continue
                memory = reference()
                if memory is None:
                    gpu.fail(f"{self.name} was given a pointer into memory that has been freed")
                if not isinstance(memory, PinnedBlock):
                    buffers.add(memory)
                    continue
                if memory not in pinned:
                    before = gpu.in_flight.as_device_sees(memory.bytes)
                    pinned[memory] = before, before.copy()
                words[position] = pinned[memory][1].ctypes.data + word - memory.address
        return buffers, pinned


def _dimensions(sizes):
    if not isinstance(sizes, tuple):
        raise TypeError(f"a grid or a block is a tuple, found {type(sizes).__name__}")
    # CuPy raises a size of 0 to 1, so an empty grid still runs one block.
    return tuple(max(1, operator.index(size)) for size in (*sizes, 1, 1)[:3])


def _as_bytes(argument):
    if type(argument) is ndarray:
        argument = argument.data
    if argument is None or type(argument) is MemoryPointer:
        return (0 if argument is None else argument.ptr).to_bytes(_POINTER_BYTES, sys.byteorder)
    if isinstance(argument, np.ndarray) and argument.size != 1:
        raise TypeError(f"only a numpy.ndarray of size one can be passed by value, found {argument.shape}")
    if isinstance(argument, np.ndarray | np.generic):
        return argument.tobytes()
    if type(argument) not in _SCALAR_TYPES:
        raise TypeError(f"Unsupported type {type(argument)}")
    if type(argument) is int and argument >= 2**63:
        return np.uint64(argument).tobytes()
    return _SCALAR_TYPES[type(argument)](argument).tobytes()
