"""A copy of a state that training can no longer change, for saving in the background."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainref.device import Array, Device, to_device
from trainref.device.transfer import HostBuffers, start_host_copy
from trainref.serialization.values import DICT_TYPES, SEQUENCE_TYPES, check_savable, is_array
from trainref.tensor import Tensor


@dataclass(frozen=True, eq=False)
class _PendingArray:
    """Stands for an array, or for a tensor of this name, until the values are on the host."""

    position: int
    tensor_name: str | None


def frozen_copy(obj: Any, buffers: HostBuffers | None = None) -> Callable[[], Any]:
    """Copy every container, tensor and array of `obj` now. What was tied stays tied.

    The result gives the copy in host memory, for `save`; on a GPU only its caller waits for the values. What
    `save` would refuse is refused here, where training still sees it. A copy that is made in `buffers`
    lasts until the next.
    """
    check_savable(obj)
    arrays: list[Array] = []
    positions: dict[int, int] = {}

    def take(leaf: Any) -> Any:
        array, name = (leaf.array, leaf.name) if isinstance(leaf, Tensor) else (leaf, None)
        if not is_array(array) and name is None:
            return leaf
        if id(array) not in positions:
            positions[id(array)] = len(arrays)
            arrays.append(array)
        return _PendingArray(positions[id(array)], name)

    skeleton = _rebuilt(obj, take, {})
    on_host = start_host_copy(arrays, buffers)

    def give(leaf: Any) -> Any:
        if not isinstance(leaf, _PendingArray):
            return leaf
        if leaf.tensor_name is None:
            return on_host()[leaf.position]
        tensor = Tensor(on_host()[leaf.position])
        tensor.name = leaf.tensor_name
        return tensor

    return lambda: _rebuilt(skeleton, give, {})


def with_tensors_on(device: Device, obj: Any) -> Any:
    """Move the tensors of a state that was just loaded, and return it."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf.array = to_device(leaf.array, device)
        return leaf

    return _rebuilt(obj, move, {})


def _rebuilt(value: Any, convert: Callable[[Any], Any], converted: dict[int, Any]) -> Any:
    """New containers, with each leaf converted once, however often it occurs."""
    kind = type(value)
    if kind in DICT_TYPES:
        return kind({key: _rebuilt(item, convert, converted) for key, item in value.items()})
    if kind in SEQUENCE_TYPES:
        return kind([_rebuilt(item, convert, converted) for item in value])
    if id(value) not in converted:
        converted[id(value)] = convert(value)
    return converted[id(value)]
