"""Counter-based randomness: a stream is a seed and the number of draws made, so it is cheap to resume.

Each draw takes one 64-bit key from the stream. Its values are Philox's output under that key, and depend on
nothing else: not on the size of earlier draws, nor on the device.
"""

import operator
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from trainref.arguments import check_type

_FORMAT = 1
_MASK = 2**64 - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15


@dataclass(slots=True)
class _Stream:
    seed: int
    draws: int = 0


class _Current(threading.local):
    # All threads share this stream, until `keyed` gives one its own.
    stream = _Stream(int.from_bytes(os.urandom(8)) >> 1)
    rank = 0


_current = _Current()


def seed(seed: int) -> None:
    """Restart trainref's random stream. `random` and `numpy.random` are not touched."""
    _current.stream.seed = _checked(seed, "the seed")
    _current.stream.draws = 0


def get_rng_state() -> dict[str, int]:
    """Return all that later draws depend on."""
    return {"format": _FORMAT, "seed": _current.stream.seed, "draws": _current.stream.draws}


def check_rng_state(state: Mapping[str, int]) -> None:
    """Raise what `set_rng_state` would raise, and change nothing."""
    check_type("a random state", state, Mapping, "a dict from get_rng_state()")
    if state.get("format", _FORMAT) != _FORMAT:
        raise ValueError(f"the random state has format {state['format']!r}; this version reads {_FORMAT}")
    if set(state) != {"format", "seed", "draws"}:
        raise ValueError(f"the random state has the keys {list(state)}; expected format, seed and draws")
    _checked(state["seed"], "the random state's seed")
    _checked(state["draws"], "the random state's count of draws")


def set_rng_state(state: Mapping[str, int]) -> None:
    """Go on from a state that `get_rng_state` gave."""
    check_rng_state(state)
    _current.stream.seed = int(state["seed"])
    _current.stream.draws = int(state["draws"])


def next_key() -> int:
    """Return the next draw's 64-bit key, and advance the stream."""
    stream = _current.stream
    stream.draws = draws = stream.draws + 1
    key = _combine(_combine(0, stream.seed), draws)
    return _combine(key, _current.rank) if _current.rank else key


@contextmanager
def for_rank(rank: int) -> Iterator[None]:
    """Make this thread's draws differ from those of other ranks with the same seed. Rank 0's stay."""
    outer, _current.rank = _current.rank, rank
    try:
        yield
    finally:
        _current.rank = outer


@contextmanager
def keyed(*integers: int) -> Iterator[None]:
    """Make this thread's draws depend on `integers` alone, leaving the main stream untouched."""
    key = len(integers)
    for integer in integers:
        key = _combine(key, operator.index(integer))
    outer = _current.stream
    _current.stream = _Stream(key)
    try:
        yield
    finally:
        _current.stream = outer


def _combine(key: int, integer: int) -> int:
    """Mix an integer into a key with SplitMix64, so that near inputs give unrelated keys."""
    mixed = (key + (integer + 1) * _GOLDEN_RATIO) & _MASK
    mixed = ((mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    mixed = ((mixed ^ (mixed >> 27)) * 0x94D049BB133111EB) & _MASK
    return mixed ^ (mixed >> 31)


def _checked(value: int, what: str) -> int:
    try:
        integer = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if not 0 <= integer <= _MASK:
        raise ValueError(f"{what} must be from 0 to 2**64 - 1, not {integer}")
    return integer
