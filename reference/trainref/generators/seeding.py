"""Seeding that makes random draws depend on a batch's position in the run, not on who reads it."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trainref import rng
from trainref.device.current import staying_on_host
from trainref.generators.wrappers import GeneratorWrapper, global_generators, restoring


def derive_key(*parts: int | str) -> int:
    """Hash `parts` into a 64-bit seed."""
    text = ",".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


@contextmanager
def seeded(
    key: int, generators: Mapping[str, GeneratorWrapper] | None = None, restore: bool = True
) -> Iterator[None]:
    """Seed `random`, `numpy.random`, trainref, PyTorch and `generators` with `key`, for the block.

    New tensors are on the host, as they are in a worker. A worker has no states to put back afterwards, and
    saves that time with `restore=False`.
    """
    defaults, own = global_generators(), generators or {}
    with restoring((*defaults, *own.values()) if restore else ()):
        for generator in defaults:
            generator.seed(key)
        for path, generator in own.items():
            generator.seed(derive_key(key, path))
        with rng.keyed(key), staying_on_host():
            yield
