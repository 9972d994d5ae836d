"""ppe's own DistributedDataParallel on gloo, and its trainer on each rank."""

from dataclasses import replace
from typing import Any

import torch
from pytorch_pfn_extras.nn.parallel import DistributedDataParallel

from trainconform.adapters.common import RANK_TRAINER_SUPPORTS
from trainconform.adapters.ppe.trainer import Setup, Trainer
from trainconform.adapters.torch.parallel import DataParallel
from trainconform.backend import Plan, ReplicaPlan
from trainconform.pytorch import Job


class RankTrainer(Trainer):
    supports = (*RANK_TRAINER_SUPPORTS, "background")
    saver_rank = 0

    def model_and_loader(self, job: Job) -> tuple[Any, Any]:
        model, _ = super().model_and_loader(job)
        torch.manual_seed(job.plan.seed + torch.distributed.get_rank())
        # The trainer calls set_epoch.
        sampler = torch.utils.data.DistributedSampler(
            job.dataset, shuffle=job.plan.shuffle, seed=job.plan.seed
        )
        return DistributedDataParallel(model), job.loader(sampler=sampler)

    def _add_snapshots(self, trainer: Any, plan: Plan) -> None:
        """Only the saver gets a background writer, since one that was never used raises at the end."""
        is_saver = torch.distributed.get_rank() == self.saver_rank
        super()._add_snapshots(trainer, replace(plan, background=plan.background and is_saver))


class Parallel(DataParallel):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup

    def wrap(self, model: Any, plan: ReplicaPlan) -> Any:
        return DistributedDataParallel(model)

    def trainer(self) -> RankTrainer:
        return RankTrainer(self._setup)
