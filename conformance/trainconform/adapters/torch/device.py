"""Starts torch's device, carries arrays to and from it, and makes sure that tensors are really there."""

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
    """Call before making a process group. Even a lone rank listens, by default on the host's own address."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


def to_tensor(array: Array, device: str) -> Any:
    """A copy. torch does not take NumPy's bfloat16, so that travels as its bits."""
    if array.dtype == _BFLOAT16:
        return to_tensor(array.view(np.int16), device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def to_array(tensor: Any, device: str) -> Array:
    """A copy. A pass on the CPU must never be reported as a GPU's, so the tensor has to be on `device`."""
    if tensor.device.type != device:
        raise AdapterError(f"the run is on {device}, but torch keeps a tensor on {tensor.device}")
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.detach().view(torch.int16), device).view(_BFLOAT16)
    return np.array(tensor.numpy(force=True))
