"""Reads the state of random generators, without drawing from them."""

from __future__ import annotations

import sys
from array import array
from typing import Any

from . import digests

_CLASSES = (
    ("random", "Random"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "Generator"),
    ("torch", "Generator"),
)


def classes() -> tuple[type, ...]:
    return tuple(getattr(sys.modules[module], name) for module, name in _CLASSES if module in sys.modules)


def shared() -> dict[str, Any]:
    """The global generators of Python and NumPy."""
    found = {"Python's global generator": getattr(sys.modules.get("random"), "_inst", None)}
    found["NumPy's global generator"] = getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None)
    return {name: each for name, each in found.items() if each is not None}


def getter(generator: Any) -> str:
    return next((f"{x}()" for x in ("getstate", "get_state") if hasattr(generator, x)), "bit_generator.state")


def state_of(generator: Any) -> tuple[str, int | None]:
    """The state as "mark/rest", and the mark's size.

    The mark is what a checkpoint that holds this state would contain: the digest of an array of that size,
    or a large integer (size 0). The size is None if there is no such thing.
    """
    if hasattr(generator, "gauss_next"):
        words = sys.modules["_random"].Random.getstate(generator)
        return f"{digests.of_bytes(array('q', words).tobytes())}/{generator.gauss_next}", len(words)
    if hasattr(generator, "initial_seed"):
        return of_torch_state(generator.get_state())
    is_legacy = hasattr(generator, "get_state")
    whole = generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    state = whole["state"]
    if "pos" in state:
        return f"{digests.of_array(state['key'])}/{state['pos']} {whole.get('gauss')}", len(state["key"])
    if "inc" in state:
        return f"{state['state']}/{whole['has_uint32']}", 0
    return f"/{digests.combined([whole])}", None


def of_torch_state(state: Any) -> tuple[str, int | None]:
    data = sys.modules["ctypes"].string_at(state.data_ptr(), state.numel())
    return f"{digests.of_bytes(data)}/", len(data)
