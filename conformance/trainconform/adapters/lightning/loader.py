"""torch's DataLoader as Fabric sets it up."""

from typing import Any

import lightning
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

from trainconform.backend import LoaderPart, LoaderPlan, Rows


class Loader(LoaderPart):
    supports = ("workers", "shuffle", "drop_last")

    def __init__(self, seeds_workers: bool) -> None:
        self._seeds_workers = seeds_workers

    def build(self, dataset: Rows, plan: LoaderPlan) -> Any:
        lightning.seed_everything(plan.seed, workers=self._seeds_workers)
        rows: Any = dataset
        loader = DataLoader(
            rows, plan.batch_size, plan.shuffle, num_workers=plan.workers, drop_last=plan.drop_last
        )
        fabric = lightning.Fabric(accelerator="cpu", devices=1, plugins=LightningEnvironment())
        return fabric.setup_dataloaders(loader)

    def draw(self) -> float:
        return float(torch.rand(()))
