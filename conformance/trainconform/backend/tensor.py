"""The tensor part: writes in place, and copies to the host that go on after the call."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

from trainconform.backend.net import Array
from trainconform.backend.part import Part, absent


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
        raise absent("tensor.fill")

    def view(self, tensor: Any, index: tuple[slice, ...]) -> Any:
        """`tensor[index]`, if the framework says that a slice shares its tensor's memory."""
        raise absent("tensor.view")

    def host_buffer(self, array: Array) -> Any:
        """A buffer on the host with the array's values, of the kind that `start_copy` writes to: pinned."""
        raise absent("tensor.start_copy")

    def peek(self, buffer: Any) -> Array:
        """What the buffer holds now. Do not wait for the device."""
        raise absent("tensor.start_copy")

    def start_copy(self, source: Any, buffer: Any, offsets: Sequence[int], counts: Sequence[int]) -> Any:
        """Begin to deal the source's rows, in order, to `buffer[offsets[i] : offsets[i] + counts[i]]`.

        It follows the work that was asked for before. Pass bad ranges on as they are, and return what `wait`
        needs. A loop over slices here is no such copy: leave the method out.
        """
        raise absent("tensor.start_copy")

    def wait(self, copy: Any) -> None:
        """Wait for that copy as the framework's docs say: on its handle, its event or its stream."""
        raise absent("tensor.start_copy")
