"""Keeps the host memory that one training step frees, for the next one."""

import contextlib
import functools

import numpy as np

# Just under the largest block from which glibc learns.
_LARGE_BLOCK_BYTES = 31 << 20


@functools.cache
def keep_freed_memory() -> None:
    """glibc would give a step's temporary arrays back to the kernel, and the next step would fault them in.

    It keeps up to twice the largest block that was ever freed, so free a large one, untouched. Unlike
    `mallopt`, this yields to the user's own MALLOC_ settings, and does nothing under another allocator.
    """
    with contextlib.suppress(MemoryError):
        np.empty(_LARGE_BLOCK_BYTES, np.uint8)
