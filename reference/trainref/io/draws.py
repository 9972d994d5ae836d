"""Random draws that depend on where a batch is in the run, and not on who reads it."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from trainref import rng
from trainref.device.current import staying_on_host
from trainref.io.generators import Generator, global_generators


def derive_key(*parts: int | str) -> int:
    """64 bits that depend on all of `parts` and on nothing else."""
    text = ",".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


@contextmanager
def keyed_draws(
    key: int, restore: bool = True, held: Mapping[str, Generator] | None = None
) -> Iterator[None]:
    """Inside, draws from `random`, `numpy.random`, trainref, PyTorch and `held` depend on `key` alone.

    New tensors are on the host, as they are in a worker.

    A worker has no streams of its own to go back to, and saves the time with `restore=False`.
    """
    generators = global_generators()
    states = [(each, each.get_state()) for each in (*generators, *(held or {}).values())] if restore else []
    try:
        for generator in generators:
            generator.seed(key)
        for path, generator in (held or {}).items():
            generator.seed(derive_key(key, path))
        with rng.keyed(key), staying_on_host():
            yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def renew_numpy_lock() -> None:
    """For a forked child: another thread may have held the global generator's lock at the fork."""
    global_stream: Any = np.random  # NumPy's stubs leave these two out
    global_stream.set_bit_generator(type(global_stream.get_bit_generator())(0))
