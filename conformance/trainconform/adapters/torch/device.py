"""Starts torch's device, and keeps a part's tensors on it."""

import os
from typing import Any

import torch

from trainconform.backend import Array, NotRun
from trainconform.pytorch import to_array, to_tensor

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)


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


class OnDevice:
    """A mixin for the parts that convert between arrays and tensors."""

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def tensor(self, array: Array) -> Any:
        return to_tensor(array, self._device)

    def array(self, tensor: Any) -> Array:
        return to_array(tensor, self._device)
