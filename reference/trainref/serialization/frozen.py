"""A copy of a state that training can no longer change, for saving in the background."""

from typing import Any

from trainref.device import to_host
from trainref.serialization.values import DICT_TYPES, SEQUENCE_TYPES, check_savable, is_array
from trainref.tensor import Tensor


def frozen_copy(obj: Any) -> Any:
    """Copy every container of `obj`, and every tensor and array to host memory. What was tied stays tied.

    The copy is for `save`. What `save` would refuse is refused here, where the caller still sees it.
    """
    check_savable(obj)
    return _copy(obj, {})


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    kind = type(value)
    if kind in DICT_TYPES:
        return kind({key: _copy(item, copies) for key, item in value.items()})
    if kind in SEQUENCE_TYPES:
        return kind([_copy(item, copies) for item in value])
    if isinstance(value, Tensor):
        if id(value) not in copies:
            copies[id(value)] = Tensor(_copy(value.array, copies))
            copies[id(value)].name = value.name
    elif is_array(value) and id(value) not in copies:
        copies[id(value)] = to_host(value).copy()
    return copies.get(id(value), value)
