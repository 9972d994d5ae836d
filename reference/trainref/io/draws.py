"""Random draws that depend on where a batch is in the run, and not on who reads it."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from trainref import rng
from trainref.device.current import staying_on_host
from trainref.io.dataset import Subset


def derive_key(*parts: int | str) -> int:
    """64 bits that depend on all of `parts` and on nothing else."""
    text = ",".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


@contextmanager
def keyed_draws(key: int, restore: bool = True) -> Iterator[None]:
    """Inside, draws from `random`, `numpy.random` and trainref depend on `key` alone.

    New tensors are on the host, as they are in a worker.

    A worker has no streams of its own to go back to, and saves the time with `restore=False`.
    """
    if restore:
        python_state = random.getstate()
        numpy_state = _numpy_state()
    try:
        random.seed(key)
        np.random.seed(key >> 32)
        with rng.keyed(key), staying_on_host():
            yield
    finally:
        if restore:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def renew_numpy_lock() -> None:
    """For a forked child: another thread may have held the global generator's lock at the fork."""
    global_stream: Any = np.random  # NumPy's stubs leave these two out
    global_stream.set_bit_generator(type(global_stream.get_bit_generator())(0))


def held_generators(dataset: object) -> list[str]:
    """The dataset's attributes that are private generators, which every worker would copy."""
    kinds = np.random.Generator | np.random.RandomState | random.Random
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    attributes = getattr(dataset, "__dict__", {})
    return [name for name, value in attributes.items() if isinstance(value, kinds)]


def _numpy_state() -> Any:
    state: Any = np.random.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        # set_state reads the words one by one, which is several times faster from a list.
        state["state"]["key"] = state["state"]["key"].tolist()
    return state
