"""torch's DataLoader and DistributedSampler, and torchdata's StatefulDataLoader for saved state."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.utils import data

from trainconform.adapters import install_command
from trainconform.backend import Array, LoaderPart, LoaderPlan, Missing, Rows, Stream
from trainconform.backend.part import AdapterError


def stateful_loader_class() -> Any:
    try:
        from torchdata.stateful_dataloader import StatefulDataLoader
    except ModuleNotFoundError as error:
        raise Missing(
            f"StatefulDataLoader needs the module {error.name!r}. Install it with: {install_command('torch')}"
        ) from None
    return StatefulDataLoader


class _Stream(data.IterableDataset):  # type: ignore[misc]
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[Array]:
        return iter(self._stream)


class Loader(LoaderPart):
    """torch's loaders leave batches on the host. For a GPU they pin them, as its docs advise."""

    supports: Collection[str] = ("workers", "shuffle", "drop_last", "ranks", "batches", "saved_workers")

    def __init__(self, device: str) -> None:
        self._pinned = device == "cuda"

    def build(self, dataset: Rows, plan: LoaderPlan) -> Any:
        return self._build(data.DataLoader, dataset, plan)

    def build_stream(self, stream: Stream, plan: LoaderPlan) -> Any:
        return self._build(data.DataLoader, _Stream(stream), plan)

    def build_resumable(self, dataset: Rows, plan: LoaderPlan) -> Any:
        return self._build(stateful_loader_class(), dataset, plan)

    def _build(self, kind: Any, dataset: Any, plan: LoaderPlan) -> Any:
        torch.manual_seed(plan.seed)
        batching: dict[str, Any] = {"batch_size": plan.batch_size, "drop_last": plan.drop_last}
        if plan.batches is not None:
            batching = {"batch_sampler": [list(batch) for batch in plan.batches]}
        elif plan.ranks is not None:
            batching["sampler"] = data.DistributedSampler(
                dataset, plan.ranks, plan.rank, shuffle=plan.shuffle, seed=plan.seed
            )
        else:
            batching["shuffle"] = plan.shuffle
        return kind(dataset, num_workers=plan.workers, pin_memory=self._pinned, **batching)

    def epoch(self, loader: Any, number: int) -> Any:
        if isinstance(loader.sampler, data.DistributedSampler):
            loader.sampler.set_epoch(number)
        return loader

    def array(self, batch: Any) -> Any:
        if self._pinned and not batch.is_pinned():
            raise AdapterError("the run is on cuda, but the loader did not pin its batch")
        return batch.numpy()

    def draw(self) -> float:
        return float(torch.rand(()))

    def worker(self) -> tuple[int, int]:
        info = data.get_worker_info()
        return (0, 1) if info is None else (info.id, info.num_workers)

    def get_state(self, loader: Any) -> Any:
        return loader.state_dict()

    def set_state(self, loader: Any, state: Any) -> None:
        loader.load_state_dict(state)
