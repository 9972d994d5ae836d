"""Starting the GPU, or saying why it cannot start. A process uses one GPU, and a fork of it uses none."""

from __future__ import annotations

import importlib
import os
import threading
from typing import TYPE_CHECKING, Any

from trainref.launcher import read_launch

if TYPE_CHECKING:
    from trainref.device.cuda.device import Gpu

_INSTALL = 'In a clone of trainconform, run: pip install ".[cuda12]" (or ".[cuda13]" for CUDA 13).'
_ADVICE = {
    "cudaErrorInsufficientDriver": (
        "there is no NVIDIA driver, or it is too old for this CuPy. Install a driver (nvidia-smi shows the "
        "newest CUDA that it serves), and give a container the GPU with --gpus all."
    ),
    "cudaErrorNoDevice": "the driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    "cudaErrorInitializationError": (
        "CUDA did not start. It cannot in a fork of a process that had started it; spawn the process instead."
    ),
}


class DeviceUnavailable(RuntimeError):
    """A GPU was asked for and cannot be used. The message has the cause and what to do."""

    def __str__(self) -> str:
        return f"cannot use a GPU: {self.args[0]}"


_gpu: Gpu | None = None
_started_before_fork = False
_starting = threading.Lock()


def _after_fork() -> None:
    global _started_before_fork, _starting
    _started_before_fork = _started_before_fork or _gpu is not None or _starting.locked()
    _starting = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def import_cupy() -> Any:
    """Return CuPy, which does not start CUDA."""
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise DeviceUnavailable(f"CuPy is not installed. {_INSTALL}") from None
        raise DeviceUnavailable(f"CuPy cannot be imported: {_one_line(error)}. {_INSTALL}") from error


def gpu_in_use() -> int | None:
    """Return the number of the GPU that this process has started, if it has."""
    return None if _gpu is None or _started_before_fork else _gpu.place.device_id


def gpu(number: int | None = None) -> Gpu:
    """Return this process's GPU, ready for this thread. The first call starts it, or the local rank's."""
    global _gpu
    if _started_before_fork:
        raise DeviceUnavailable(
            "this process is a fork, such as a DataLoader worker, of one that had started CUDA. Keep a "
            "dataset's tensors on the host (tensor.cpu()), and spawn other processes instead of forking them."
        )
    if _gpu is None:
        with _starting:
            _gpu = _gpu or _start(number)
    if number is not None and number != _gpu.place.device_id:
        raise DeviceUnavailable(
            f"gpu:{number} was asked for, but this process uses {_gpu.name}. Start a process for each GPU."
        )
    _gpu.use()
    return _gpu


def _start(number: int | None) -> Gpu:
    from trainref.device.cuda.device import Gpu

    cupy = import_cupy()
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        status = str(error).partition(":")[0]
        advice = _ADVICE.get(status, f"CUDA did not start: {_one_line(error)}. Check nvidia-smi.")
        raise DeviceUnavailable(f"{advice} ({status})" if status in _ADVICE else advice) from None
    if number is None:
        number = read_launch().local_rank % max(count, 1)
    if number >= count:
        raise DeviceUnavailable(f"there is no gpu:{number}; CUDA sees {count}. Check CUDA_VISIBLE_DEVICES.")
    try:
        started = Gpu(cupy, number)
        # CuPy loads NVRTC and cuBLAS at their first use, which would be in the middle of a job.
        square = cupy.ones((2, 2), "float32")
        started.download(square @ (square + square))
    except Exception as error:
        raise DeviceUnavailable(
            f"gpu:{number} is there, but CuPy cannot compute on it: {_one_line(error)}. If a library or a "
            f"header is missing: {_INSTALL}"
        ) from error
    return started


def _one_line(error: Exception) -> str:
    return " ".join(word for word in str(error).split() if word.strip("=")).rstrip(".")
