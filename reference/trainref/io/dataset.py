"""Map-style and iterable datasets."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trainref.arguments import check_type
from trainref.device import CUDAPinnedPlace, to_host
from trainref.tensor import Tensor, to_tensor

Sample = TypeVar("Sample")


class Dataset(Generic[Sample]):
    """A map-style dataset. Subclassing is optional: a loader takes anything with these two methods."""

    def __getitem__(self, index: int) -> Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")


class IterableDataset(Dataset[Sample]):
    """A stream of samples. One worker reads it, so each item arrives once.

    Set `shards_itself = True` if `__iter__` picks its own share by `get_worker_info()`: then every
    worker reads.
    """

    shards_itself: bool = False

    def __iter__(self) -> Iterator[Sample]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")

    def __getitem__(self, index: int) -> Sample:
        raise TypeError(f"{type(self).__name__} is a stream and cannot be indexed")

    def __len__(self) -> int:
        # list() asks for a length, and only a TypeError tells it that there is none.
        raise TypeError(f"{type(self).__name__} is a stream and has no length")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is row i of each tensor or array. The rows stay on the host, where workers can read them."""

    def __init__(self, tensors: Sequence[Tensor | ArrayLike]) -> None:
        check_type("tensors", tensors, list | tuple, "a list or tuple")
        self.tensors = tensors
        self._columns = [_readable_by_workers(tensor) for tensor in tensors]
        shapes = [column.shape for column in self._columns]
        if () in shapes or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(f"tensors must share their first dimension, found shapes {shapes}")
        for column in self._columns:
            if column.dtype.kind in "OSU":
                raise TypeError(f"tensors must hold numbers, found dtype {column.dtype}")

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(to_tensor(column[index]) for column in self._columns)

    def __len__(self) -> int:
        return len(self._columns[0])

    def _gather(self, indices: list[int]) -> list[NDArray[Any]]:
        """Return the collated batch of these samples, in one pass over each column."""
        rows = np.asarray(indices)
        return [column.take(rows, axis=0) for column in self._columns]


def _readable_by_workers(column: Tensor | ArrayLike) -> NDArray[Any]:
    if not isinstance(column, Tensor):
        return np.asarray(column)
    # A fork does not inherit pinned memory.
    return column.numpy() if isinstance(column.place, CUDAPinnedPlace) else to_host(column.array)


class Subset(Dataset[Sample]):
    """The samples of `dataset` at `indices`, in that order."""

    def __init__(self, dataset: Dataset[Sample] | Sequence[Sample], indices: Sequence[int]) -> None:
        if isinstance(dataset, IterableDataset):
            raise TypeError(f"Subset needs a map-style dataset, found the stream {type(dataset).__name__}")
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: int) -> Sample:
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)
