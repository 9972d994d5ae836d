"""trainref's `fill_` and `async_write`."""

from collections.abc import Sequence
from typing import Any

import trainref
from trainconform.adapters.paddle_like.state import BaseTensors
from trainconform.adapters.reference.device import on_device
from trainconform.backend import Array

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64"),
)


class Tensors(BaseTensors):
    dtypes = DTYPES

    def tensor(self, array: Array) -> trainref.Tensor:
        return on_device(trainref.to_tensor(array))

    def array(self, tensor: trainref.Tensor) -> Array:
        return on_device(tensor).numpy()

    def host_buffer(self, array: Array) -> trainref.Tensor:
        return trainref.to_tensor(array).pin_memory()

    def peek(self, buffer: trainref.Tensor) -> Array:
        return buffer.numpy()

    def start_copy(self, source: Any, buffer: Any, offsets: Sequence[int], counts: Sequence[int]) -> Any:
        return trainref.async_write(source, buffer, offsets, counts)

    def wait(self, copy: Any) -> None:
        copy.wait()
