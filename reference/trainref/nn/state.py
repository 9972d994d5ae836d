"""Loading a state into a layer's tensors. Everything is checked first, so a refused load changes nothing."""

from collections.abc import Mapping
from typing import Any

from trainref.arguments import check_type
from trainref.device import device_of, to_device, to_host
from trainref.tensor import Parameter, Tensor
from trainref.tensor.loading import array_of, mismatch, raise_mismatches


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
