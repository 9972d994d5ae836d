"""Copies between NumPy arrays and torch tensors, bfloat16 included."""

from typing import Any

import ml_dtypes
import numpy as np
import torch

from trainconform.backend import Array
from trainconform.backend.part import AdapterError

_BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)


def to_tensor(array: Array, device: str = "cpu") -> Any:
    """Copy the array. torch does not accept NumPy's bfloat16, so that is passed as int16."""
    if array.dtype == _BFLOAT16:
        return to_tensor(array.view(np.int16), device).view(torch.bfloat16)
    return torch.tensor(array, device=device)


def to_array(tensor: Any, device: str = "cpu") -> Array:
    """Copy the tensor. It must be on `device`, so that a pass on the CPU is never reported for a GPU."""
    if tensor.device.type != device:
        raise AdapterError(f"the run is on {device}, but torch keeps a tensor on {tensor.device}")
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.detach().view(torch.int16), device).view(_BFLOAT16)
    return np.array(tensor.numpy(force=True))
