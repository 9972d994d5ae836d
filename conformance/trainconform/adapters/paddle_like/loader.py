"""`io.DataLoader`, its samplers and its autotuning."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from trainconform.backend import Array, LoaderPart, LoaderPlan, Rows, Stream


class BaseLoader(LoaderPart):
    api: Any
    supports: Collection[str] = ("workers", "shuffle", "drop_last", "ranks", "batches")

    def build(self, dataset: Rows, plan: LoaderPlan) -> Any:
        self.api.seed(plan.seed)
        io = self.api.io
        batching = {"batch_size": plan.batch_size, "shuffle": plan.shuffle, "drop_last": plan.drop_last}
        if plan.ranks is not None:
            sampler = io.DistributedBatchSampler(dataset, num_replicas=plan.ranks, rank=plan.rank, **batching)
            return io.DataLoader(dataset, batch_sampler=sampler, num_workers=plan.workers)
        if plan.batches is not None:
            sampler = [list(batch) for batch in plan.batches]
            return io.DataLoader(dataset, batch_sampler=sampler, num_workers=plan.workers)
        return io.DataLoader(dataset, num_workers=plan.workers, **batching)

    def build_stream(self, stream: Stream, plan: LoaderPlan) -> Any:
        class Wrapped(self.api.io.IterableDataset):  # type: ignore[name-defined, misc]
            # The reference reads this attribute, and Paddle ignores it.
            shards_itself = stream.shards_itself

            def __iter__(self) -> Iterator[Array]:
                return iter(stream)

        return self.api.io.DataLoader(Wrapped(), batch_size=plan.batch_size, num_workers=plan.workers)

    def array(self, batch: Any) -> Array:
        return np.asarray(batch.numpy())

    def draw(self) -> float:
        return float(self.api.rand([1]).numpy()[0])

    def worker(self) -> tuple[int, int]:
        info = self.api.io.get_worker_info()
        return (0, 1) if info is None else (info.id, info.num_workers)

    def autotune(self, enable: bool, steps: int | None) -> None:
        self.set_config(
            {"dataloader": {"enable": enable} | ({} if steps is None else {"tuning_steps": steps})}
        )

    def workers(self, loader: Any) -> Any:
        return loader.num_workers
