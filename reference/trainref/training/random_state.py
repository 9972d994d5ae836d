"""The three global generators that a step may draw from: trainref's, `random` and `numpy.random`."""

import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from trainref import rng
from trainref.generators.seeding import derive_key

RandomState = dict[str, Any]


def get_random_state() -> RandomState:
    """All three states, in plain values that compare with `==`.

    Their words are in hexadecimal: lists of them are slow to save, and `paddle.load` refuses bytes.
    """
    version, words, spare_gauss = random.getstate()
    packed_words = struct.pack(f"<{len(words)}I", *words).hex()
    return {
        "trainref": rng.get_rng_state(),
        "python": {"version": version, "words": packed_words, "spare_gauss": spare_gauss},
        "numpy": _pack_arrays(np.random.get_state(legacy=False)),
    }


def set_random_state(state: RandomState) -> None:
    python = state["python"]
    words = tuple(np.frombuffer(bytes.fromhex(python["words"]), "<u4").tolist())
    rng.set_rng_state(state["trainref"])
    random.setstate((python["version"], words, python["spare_gauss"]))
    np.random.set_state(_unpack_arrays(state["numpy"]))


def branched(state: RandomState, iteration: int) -> RandomState:
    """Derive new states from `state` and `iteration`, which repeat none of the draws that follow `state`."""
    with restoring_random_state():
        set_random_state(state)
        rng.seed(derive_key(rng.next_key(), iteration))
        random.seed(derive_key(random.getrandbits(64), iteration))
        np.random.seed(derive_key(np.random.bytes(8).hex(), iteration) >> 32)
        return get_random_state()


def _pack_arrays(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "hex": value.tobytes().hex()}
    if isinstance(value, dict):
        return {key: _pack_arrays(item) for key, item in value.items()}
    return value


def _unpack_arrays(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value.keys() == {"dtype", "hex"}:
        return np.frombuffer(bytes.fromhex(value["hex"]), value["dtype"])
    return {key: _unpack_arrays(item) for key, item in value.items()}


@contextmanager
def restoring_random_state() -> Iterator[RandomState]:
    state = get_random_state()
    try:
        yield state
    finally:
        set_random_state(state)
