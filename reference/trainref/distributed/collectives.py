"""The collectives that a training script calls itself."""

from trainref.device import is_half
from trainref.distributed.environment import current_group, init_parallel_env
from trainref.tensor import Tensor


def barrier() -> None:
    """Wait for all ranks to get here."""
    init_parallel_env()
    current_group().barrier("barrier()")


def all_reduce(tensor: Tensor) -> None:
    """Overwrite `tensor` with its sum over all ranks, taken in rank order. It is meant for metrics."""
    if not isinstance(tensor, Tensor) or tensor.dtype.kind == "b":
        raise TypeError(f"all_reduce needs a numeric tensor, found {getattr(tensor, 'dtype', type(tensor))}")
    init_parallel_env()
    group = current_group()
    row = tensor.array.astype("float32" if is_half(tensor.dtype) else tensor.dtype, order="C").reshape(-1)
    kind = f"{tensor.dtype}{tensor.shape} at {type(tensor.place).__name__}"
    kinds = group.all_gather_object("all_reduce()", kind)
    if len(set(kinds)) > 1:
        raise ValueError(f"all_reduce needs the same kind of tensor on every rank, found {kinds}")
    tensor.array[...] = group.sum_rows(group.all_gather(row)).reshape(tensor.array.shape)
    tensor.mark_written()
