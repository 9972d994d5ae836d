"""Loads and starts trainref's device, and makes sure that what is graded is really on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import trainref
from trainconform.adapters.paddle_like.model import read_model
from trainconform.backend import Arrays, NotRun
from trainconform.backend.part import AdapterError

T = TypeVar("T", bound=trainref.Tensor)

# Tracked here, since trainref's own report of its device is part of what is graded.
_wants_gpu = False


@contextmanager
def _needing_a_gpu() -> Iterator[None]:
    try:
        yield
    except trainref.device.DeviceUnavailable as reason:
        raise NotRun(*reason.args) from None


def load_cupy() -> str:
    """Import it without starting CUDA, and return its version."""
    with _needing_a_gpu():
        return str(trainref.device.import_cupy().__version__)


def start_gpu() -> None:
    global _wants_gpu
    _wants_gpu = True
    with _needing_a_gpu():
        trainref.set_device("gpu")
    on_device(trainref.to_tensor([1.0])).numpy()


def on_device(tensor: T) -> T:
    """Check and return the tensor, so that a pass on the CPU is never reported for a GPU."""
    if _wants_gpu and not isinstance(tensor.place, trainref.CUDAPlace):
        raise AdapterError(f"trainref was set to the GPU, but keeps a tensor at {tensor.place}")
    return tensor


def read_on_device(model: trainref.nn.Layer) -> Arrays:
    for parameter in model.parameters():
        on_device(parameter)
    return read_model(model)
