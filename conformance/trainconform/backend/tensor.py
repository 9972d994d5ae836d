"""The tensor part: writes in place, and copies to the host that go on after the call."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from trainconform.backend.net import Array
from trainconform.backend.part import Part, Unsupported

_NO_COPY = "the adapter has no asynchronous copy of rows"


class TensorPart(Part, ABC):
    """Tensors and buffers are the framework's own objects, which the suite hands back.

    Each method is one call of the framework. Check, convert and wait for nothing that it does not.
    """

    dtypes: Collection[str] = ("float32",)
    """NumPy's names for the dtypes that the framework's tensors have."""

    @abstractmethod
    def tensor(self, array: Array) -> Any:
        """A new tensor on the backend's device, with the array's dtype and values."""

    @abstractmethod
    def array(self, tensor: Any) -> Array:
        """The tensor's values; bfloat16 as `ml_dtypes.bfloat16`."""

    def fill(self, tensor: Any, value: bool | int | float) -> None:
        """The framework's fill in place, given this Python number."""
        raise Unsupported("the adapter has no fill in place")

    def view(self, tensor: Any, index: tuple[slice, ...]) -> Any:
        """`tensor[index]`, if the framework says that a slice shares its tensor's memory."""
        raise Unsupported("the adapter has no views")

    def host_buffer(self, array: Array) -> Any:
        """A buffer on the host with the array's values, of the kind that `start_copy` writes to: pinned."""
        raise Unsupported(_NO_COPY)

    def peek(self, buffer: Any) -> Array:
        """What the buffer holds now. Do not wait for the device."""
        raise Unsupported(_NO_COPY)

    def start_copy(self, source: Any, buffer: Any, offsets: Sequence[int], counts: Sequence[int]) -> Any:
        """Begin to deal the source's rows, in order, to `buffer[offsets[i] : offsets[i] + counts[i]]`.

        It follows the work that was asked for before. Pass bad ranges on as they are, and return what `wait`
        needs. A loop over slices here is no such copy: leave the method out.
        """
        raise Unsupported(_NO_COPY)

    def wait(self, copy: Any) -> None:
        """Wait for that copy as the framework's docs say: on its handle, its event or its stream."""
        raise Unsupported(_NO_COPY)
