"""Starts torch's device, and copies arrays to and from it."""

import os
from typing import Any

import ml_dtypes
import numpy as np
import torch

from trainconform.backend import Array, NotRun
from trainconform.backend.part import AdapterError

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)
_BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)


def start_gpu() -> None:
    if not torch.backends.cuda.is_built():
        raise NotRun(f"torch {torch.__version__} was built without CUDA. Install a CUDA build of it.")
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        raise NotRun(f"torch cannot use a GPU: {error}") from None


def stay_on_loopback() -> None:
    """Call this before creating a process group. By default even a single rank listens on the network."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def to_tensor(array: Array, device: str) -> Any:
    """Copy the array. torch does not accept NumPy's bfloat16, so that is passed as int16."""
    if array.dtype == _BFLOAT16:
        return to_tensor(array.view(np.int16), device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def to_array(tensor: Any, device: str) -> Array:
    """Copy the tensor. It must be on `device`, so that a pass on the CPU is never reported for a GPU."""
    if tensor.device.type != device:
        raise AdapterError(f"the run is on {device}, but torch keeps a tensor on {tensor.device}")
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.detach().view(torch.int16), device).view(_BFLOAT16)
    return np.array(tensor.numpy(force=True))


class OnDevice:
    """A mixin for the parts that convert between arrays and tensors."""

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def tensor(self, array: Array) -> Any:
        return to_tensor(array, self._device)

    def array(self, tensor: Any) -> Array:
        return to_array(tensor, self._device)
