"""trainref's DataLoader, which adds saved state and a sharded stream to Paddle's."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import trainref
from trainconform.adapters.json_lines import json_lines_in, write_json_lines
from trainconform.adapters.paddle_like.loader import BaseLoader
from trainconform.adapters.reference.device import on_device
from trainconform.backend import Array, LoaderPlan


class Loader(BaseLoader):
    api = trainref
    supports = (*BaseLoader.supports, "buffer_size", "saved_workers")

    def write_shards(self, shards: Sequence[Array], folder: Path) -> None:
        write_json_lines(shards, folder)

    def build_sharded(self, shards: Sequence[Array], folder: Path, plan: LoaderPlan) -> Any:
        trainref.seed(plan.seed)
        stream = trainref.io.ShardedStream(
            json_lines_in(folder),
            transform=lambda line: np.array(json.loads(line)["row"]),
            shuffle_buffer=plan.buffer_size or 0,
            seed=plan.seed,
            num_replicas=plan.ranks,
            rank=plan.rank,
        )
        return trainref.io.DataLoader(stream, batch_size=plan.batch_size, num_workers=plan.workers)

    def array(self, batch: Any) -> Array:
        return super().array(on_device(batch))

    def get_state(self, loader: Any) -> Any:
        return loader.state_dict()

    def set_state(self, loader: Any, state: Any) -> None:
        loader.set_state_dict(state)

    def set_config(self, config: Mapping[str, Any] | str) -> None:
        trainref.autotune.set_config(config if isinstance(config, str) else dict(config))
