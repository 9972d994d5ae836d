"""StreamingDataset under StreamingDataLoader. It reads its own format, so rows are written first."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import litdata
import torch
from litdata.streaming import Cache

from trainconform.backend import Array, LoaderPart, LoaderPlan, Rows


def _write_chunk(items: Sequence[Any] | Array, folder: str) -> str:
    cache = Cache(folder, chunk_size=len(items))
    for index, item in enumerate(items):
        cache[index] = item
    cache.done()
    cache.merge()
    return folder


class Loader(LoaderPart):
    supports = ("workers", "shuffle", "drop_last", "ranks", "buffer_size", "saved_workers")
    streams_only = True

    def build(self, dataset: Rows, plan: LoaderPlan) -> Any:
        # A state fits only the folder that it was taken from.
        folder = Path(f"indices-{len(dataset)}").absolute()
        if not folder.exists():
            _write_chunk(range(len(dataset)), str(folder))
        return self._build(str(folder), plan, dataset.__getitem__)

    def write_shards(self, shards: Sequence[Array], folder: Path) -> None:
        chunks = [_write_chunk(shard, mkdtemp(dir=folder)) for shard in shards]
        litdata.merge_datasets(chunks, str(folder / "merged"))

    def build_sharded(self, shards: Sequence[Array], folder: Path, plan: LoaderPlan) -> Any:
        return self._build(str(folder / "merged"), plan)

    def _build(self, folder: str, plan: LoaderPlan, transform: Callable[[int], Array] | None = None) -> Any:
        os.environ.update(WORLD_SIZE=str(plan.ranks or 1), GLOBAL_RANK=str(plan.rank))
        torch.manual_seed(plan.seed)
        dataset = litdata.StreamingDataset(
            folder,
            shuffle=plan.shuffle,
            seed=plan.seed,
            drop_last=plan.drop_last or None,
            transform=transform,
        )
        return litdata.StreamingDataLoader(dataset, batch_size=plan.batch_size, num_workers=plan.workers)

    def array(self, batch: Any) -> Any:
        return batch.numpy()

    def draw(self) -> float:
        return float(torch.rand(()))

    def get_state(self, loader: Any) -> Any:
        return loader.state_dict()

    def set_state(self, loader: Any, state: Any) -> None:
        loader.load_state_dict(state)
