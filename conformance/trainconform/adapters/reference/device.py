"""Loads and starts trainref's device, and makes sure that what is graded is really on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import trainref
from trainconform.adapters import paddle_api
from trainconform.backend import Arrays, NotRun
from trainconform.backend.part import AdapterError

T = TypeVar("T", bound=trainref.Tensor)

# What was asked for, and not what trainref says that it uses.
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
    """The tensor itself. A pass on the CPU must never be reported as a GPU's."""
    if _wants_gpu and not isinstance(tensor.place, trainref.CUDAPlace):
        raise AdapterError(f"trainref was set to the GPU, but keeps a tensor at {tensor.place}")
    return tensor


def read_on_device(model: trainref.nn.Layer) -> Arrays:
    for parameter in model.parameters():
        on_device(parameter)
    return paddle_api.read_model(model)
