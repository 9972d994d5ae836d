"""Checks and copies for loading a state. Everything is checked first, so a failed load changes nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainref.arguments import check_type
from trainref.device import Array, DType, device_of, to_device, to_host
from trainref.tensor import Parameter, Tensor


def check(targets: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool) -> None:
    """Raise if a value does not fit its tensor or, with `strict`, is missing."""
    check_type("a layer's state", state, Mapping)
    problems = []
    for key, target in targets.items():
        if key not in state:
            if strict:
                problems.append(f"{key}: missing")
        elif problem := mismatch(state[key], target.shape, target.dtype):
            problems.append(f"{key}: {problem}")
    raise_mismatches(problems, "the layer")


def conflicts(targets: Mapping[str, Tensor], state: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the pairs of keys that name one shared tensor but bring different values."""
    last_key: dict[Tensor, str] = {}
    pairs = []
    for key, target in targets.items():
        if key not in state:
            continue
        if target in last_key and not _same_bits(state[last_key[target]], state[key]):
            pairs.append((last_key[target], key))
        last_key[target] = key
    return pairs


def _same_bits(first: Any, second: Any) -> bool:
    if first is second:
        return True
    return to_host(array_of(first)).tobytes() == to_host(array_of(second)).tobytes()


def copy_in(targets: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Copy a checked state into the tensors."""
    # The state may hold the layer's own tensors under other keys. Those are set aside before any write.
    own_memory = {id(target.last_write) for target in targets.values()}
    sources = {}
    for key, target in targets.items():
        if key in state and state[key] is not target:
            is_own = isinstance(state[key], Tensor) and id(state[key].last_write) in own_memory
            if isinstance(target, Parameter):
                target.loaded_from = state[key].name if isinstance(state[key], Tensor) else ""
            sources[target] = state[key].detach().clone() if is_own else state[key]
    for target, source in sources.items():
        target.array[...] = to_device(array_of(source), device_of(target.array))
        target.mark_written()


def mismatch(value: Any, shape: Sequence[int], dtype: DType) -> str | None:
    """Say why `value` cannot be loaded into a tensor of this shape and dtype, or None if it can."""
    expected = f"expected shape {list(shape)} and dtype {dtype}"
    if not isinstance(value, Tensor | np.ndarray | np.generic):
        return f"found {type(value).__name__}, not a tensor or array; {expected}"
    if list(value.shape) != list(shape) or value.dtype.type != dtype.type:
        return f"found shape {list(value.shape)} and dtype {value.dtype}; {expected}"
    return None


def raise_mismatches(problems: Sequence[str], what: str) -> None:
    """Raise one error that lists all `problems`, if there are any."""
    if problems:
        raise ValueError("\n  ".join([f"the state does not fit {what}, so nothing was loaded:", *problems]))


def array_of(value: Any) -> Array:
    """Return a tensor's array, or a host value as an array."""
    return value.array if isinstance(value, Tensor) else np.asarray(value)
