"""A strict stand-in for CuPy, on which GPU code runs without a GPU.

It computes with NumPy, at once, but keeps the books of a GPU that is as late as CUDA allows: nothing is
complete until the host has waited for it. It is never more lenient than CuPy on purpose, and its results
say nothing of a real GPU's speed or rounding.
"""

import sys

from standin.errors import Mistake
from standin.gpu import Gpu
from standin.module import new_cupy

__all__ = ["Mistake", "gpu_of", "install", "is_started", "new_cupy"]


def gpu_of(cupy) -> Gpu:
    """Return the simulated GPU behind a stand-in."""
    return cupy._gpu


def is_started(cupy):
    """Say whether any call was made that would initialize CUDA."""
    return gpu_of(cupy).owner_pid is not None


def install():
    """Make `import cupy` give a new stand-in, and return it."""
    cupy = sys.modules["cupy"] = new_cupy()
    return cupy
