"""What the tests of plans share."""

import contextlib
from unittest import mock

import numpy as np

from trainref.device import CPU, compiled, get_device
from trainref.device.cpu_kernels import CpuKernels
from trainref.jit.plan.run import Run


def bits(*tensors):
    """All that a tensor holds, but which NaN."""

    def of(tensor):
        array = tensor.numpy()
        is_nan = array != array
        return (
            array.dtype,
            array.shape,
            np.where(is_nan, np.zeros_like(array), array).tobytes(),
            is_nan.tobytes(),
        )

    return [None if each is None else of(each) for each in tensors]


@contextlib.contextmanager
def compiler(is_there):
    library = compiled.library() if is_there else None
    with (
        mock.patch.object(compiled, "library", lambda: library),
        mock.patch.object(CPU, "kernels", CpuKernels()),
    ):
        yield


@contextlib.contextmanager
def counting(method):
    """Yield a list that gets an item for each call of `Run`'s method, but for those that decline."""
    calls, original = [], getattr(Run, method)

    def counted(*arguments):
        if (result := original(*arguments)) is not False:
            calls.append(None)
        return result

    with mock.patch.object(Run, method, counted):
        yield calls


def on_cpu(count):
    """A GPU has no plans."""
    return count if get_device() == "cpu" else 0
