"""Seeding that makes random draws depend on a batch's position in the run, not on who reads it."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from trainref import rng
from trainref.device.current import staying_on_host
from trainref.generators.wrappers import GeneratorWrapper, global_generators, restoring


def derive_key(*parts: int | str) -> int:
    """Hash `parts` into a 64-bit seed."""
    text = ",".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest())


def seeded(
    key: int, generators: Mapping[str, GeneratorWrapper] | None = None, restore: bool = True
) -> AbstractContextManager[None]:
    """Seed `random`, `numpy.random`, trainref, PyTorch and `generators` with `key`, for the block.

    New tensors are on the host, as they are in a worker. A worker has no states to put back afterwards, and
    saves that time with `restore=False`.
    """
    if restore:
        return _seeded_and_restored(key, generators or {})
    for generator in global_generators():
        generator.seed(key)
    if generators:
        for path, generator in generators.items():
            generator.seed(derive_key(key, path))
    return rng.keyed(key)


@contextmanager
def _seeded_and_restored(key: int, generators: Mapping[str, GeneratorWrapper]) -> Iterator[None]:
    with (
        restoring((*global_generators(), *generators.values())),
        seeded(key, generators, restore=False),
        staying_on_host(),
    ):
        yield
