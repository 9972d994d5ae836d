"""`Dataset` and `IterableDataset`, whose batches are dicts with the one column "row"."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import datasets
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from trainconform.adapters.json_lines import json_lines_in, write_json_lines
from trainconform.adapters.torch.loader import Loader as TorchLoader
from trainconform.backend import Array, LoaderPlan, Rows, Stream, Unsupported


def _look_up(rows: Rows, batch: dict[str, list[int]]) -> dict[str, list[Array]]:
    return {"row": [rows[index] for index in batch["index"]]}


def _as_dataset(rows: Rows) -> Any:
    indices = datasets.Dataset.from_dict({"index": list(range(len(rows)))})
    return indices.with_transform(partial(_look_up, rows))


def _examples(stream: Stream) -> Iterator[dict[str, Array]]:
    for row in stream:
        yield {"row": row}


class Loader(TorchLoader):
    supports = (*TorchLoader.supports, "buffer_size")

    def __init__(self) -> None:
        super().__init__("cpu")
        datasets.config.HF_DATASETS_CACHE = Path("datasets-cache").absolute()

    def build(self, dataset: Rows, plan: LoaderPlan) -> Any:
        return super().build(_as_dataset(dataset), plan)

    def build_resumable(self, dataset: Rows, plan: LoaderPlan) -> Any:
        return super().build_resumable(_as_dataset(dataset), plan)

    def build_stream(self, stream: Stream, plan: LoaderPlan) -> Any:
        examples = datasets.IterableDataset.from_generator(_examples, gen_kwargs={"stream": stream})
        return self._build(DataLoader, examples, plan)

    def write_shards(self, shards: Sequence[Array], folder: Path) -> None:
        write_json_lines(shards, folder)

    def build_sharded(self, shards: Sequence[Array], folder: Path, plan: LoaderPlan) -> Any:
        stream = datasets.load_dataset(
            "json", data_files=json_lines_in(folder), split="train", streaming=True
        )
        if plan.shuffle:
            stream = stream.shuffle(seed=plan.seed, buffer_size=plan.buffer_size)
        if plan.ranks:
            stream = split_dataset_by_node(stream, rank=plan.rank, world_size=plan.ranks)
        return StatefulDataLoader(stream.with_format("torch"), plan.batch_size, num_workers=plan.workers)

    def epoch(self, loader: Any, number: int) -> Any:
        if isinstance(loader.dataset, datasets.IterableDataset):
            loader.dataset.set_epoch(number)
        return super().epoch(loader, number)

    def array(self, batch: Any) -> Any:
        return batch["row"].numpy()

    def worker(self) -> tuple[int, int]:
        raise Unsupported("datasets itself divides a stream's shards among the workers", lacking_in="neither")
