"""Moving tensors between the host, pinned memory and the GPU."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainref.arguments import check_type
from trainref.device import CPU, CPUPlace, CUDAPinnedPlace, CUDAPlace, Place, device_at, device_of, to_host
from trainref.device.base import Transfer
from trainref.ops import elementwise
from trainref.tensor import capturing, creation, dispatch
from trainref.tensor.core import Tensor


def cpu(x: Tensor) -> Tensor:
    """Return `x` on the host: itself if it is there, or else a copy through which gradients flow."""
    return at(x, CPUPlace())


def cuda(x: Tensor, device_id: int | None = None) -> Tensor:
    """Return `x` on the GPU: itself if it is there, or else a copy through which gradients flow."""
    return at(x, "gpu" if device_id is None else CUDAPlace(device_id))


def at(x: Tensor, place: Place | str) -> Tensor:
    device = device_at(place)
    return x if device_of(x.array) is device else dispatch.apply(elementwise.TO_DEVICE, x, place=device.place)


def pin_memory(x: Tensor) -> Tensor:
    """Return a copy, with no gradient, in pinned memory: ordinary memory in a process that uses no GPU."""
    return creation.to_tensor(x, place=CUDAPinnedPlace())


def async_write(
    src: Tensor, dst: Tensor, offset: Tensor | Sequence[int], count: Tensor | Sequence[int]
) -> Transfer:
    """Copy the rows of `src` as they are now: the next `count[i]` go to `dst` from row `offset[i]` on.

    From a GPU, `dst` must be pinned, and has the rows only after the result's `wait()` or `synchronize()`.
    """
    for name, tensor in (("src", src), ("dst", dst)):
        check_type(name, tensor, Tensor)
    if not (src.ndim and dst.ndim) or src.shape[1:] != dst.shape[1:] or src.dtype != dst.dtype:
        raise ValueError(
            f"src is {src.dtype}{src.shape} and dst is {dst.dtype}{dst.shape}; expected rows of one kind"
        )
    device = device_of(src.array)
    is_reachable = device_of(dst.array) is CPU if device is CPU else isinstance(dst.place, CUDAPinnedPlace)
    if not is_reachable or not dst.array.flags.c_contiguous:
        raise ValueError(f"dst must be a contiguous tensor from pin_memory(), found one at {dst.place}")
    runs = _runs(_integers("offset", offset), _integers("count", count), len(src), len(dst))
    dst.mark_written()
    return device.write_rows(src.array, dst.array, runs)


def _integers(name: str, values: Tensor | Sequence[int]) -> list[int]:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a list of integers, found {array.dtype}{list(array.shape)}")
    return [int(value) for value in array]


def _runs(offsets: list[int], counts: list[int], source_rows: int, target_rows: int) -> list[range]:
    if len(offsets) != len(counts):
        raise ValueError(f"there are {len(offsets)} offsets but {len(counts)} counts")
    runs = [range(offset, offset + count) for offset, count in zip(offsets, counts, strict=True)]
    for run in runs:
        if not 0 <= run.start <= run.stop <= target_rows:
            raise ValueError(
                f"offset {run.start} with count {run.stop - run.start} does not fit dst's {target_rows} rows"
            )
    if sum(counts) != source_rows:
        raise ValueError(f"the counts add up to {sum(counts)}, but src has {source_rows} rows")
    for first, second in itertools.pairwise(sorted(filter(None, runs), key=lambda run: run.start)):
        if second.start < first.stop:
            raise ValueError(f"the ranges at the offsets {first.start} and {second.start} overlap")
    return runs


def host_values(x: Tensor) -> NDArray[Any]:
    """Return the values for the user to read, which a capture may forbid."""
    if (recorder := capturing.current.recorder) is not None:
        recorder.check_readable(x)
    x.array.strides  # noqa: B018 - raises for a symbol outside its capture
    return to_host(x.array)
