"""torch's DataLoader as the Runner builds it, with MMEngine's sampler, collation and worker seeds."""

from typing import Any

import torch
from mmengine.runner import Runner, set_random_seed
from mmengine.utils.dl_utils import set_multi_processing

from trainconform.backend import LoaderPart, LoaderPlan, Rows


class Loader(LoaderPart):
    supports = ("workers", "shuffle", "drop_last")

    def __init__(self, persistent_workers: bool) -> None:
        self._persistent_workers = persistent_workers

    def build(self, dataset: Rows, plan: LoaderPlan) -> Any:
        set_multi_processing()  # as the Runner does first: workers are forks
        settings = {
            "dataset": dataset,
            "sampler": {"type": "DefaultSampler", "shuffle": plan.shuffle},
            "collate_fn": {"type": "default_collate"},
            "batch_size": plan.batch_size,
            "drop_last": plan.drop_last,
            "num_workers": plan.workers,
            "persistent_workers": self._persistent_workers and plan.workers > 0,
        }
        return Runner.build_dataloader(settings, seed=set_random_seed(plan.seed))

    def epoch(self, loader: Any, number: int) -> Any:
        loader.sampler.set_epoch(number)
        return loader

    def draw(self) -> float:
        return float(torch.rand(()))
