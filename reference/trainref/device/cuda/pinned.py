"""Pinned host memory, the only kind that a GPU reads and writes while the host goes on."""

from typing import Any

import numpy as np

from trainref.device.base import HostArray


def pinned_bytes(cupy: Any, count: int) -> HostArray:
    """Return `count` bytes from CuPy's pool, which takes them back when the last view is gone."""
    # An empty allocation has no address.
    return np.frombuffer(cupy.cuda.alloc_pinned_memory(max(count, 1)), np.uint8, count)
