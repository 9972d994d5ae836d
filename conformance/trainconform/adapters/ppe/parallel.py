"""ppe's own DistributedDataParallel on gloo, and its trainer on each rank."""

from dataclasses import replace
from typing import Any

import torch
from pytorch_pfn_extras.nn.parallel import DistributedDataParallel

from trainconform.adapters.ppe.trainer import Setup, Trainer
from trainconform.adapters.torch.parallel import Parallel as TorchParallel
from trainconform.adapters.torch.parallel import Replica
from trainconform.backend import ParallelPart, Plan, ReplicaPlan


class RankTrainer(Trainer):
    supports = ("hooks", "save_every", "keep", "resume", "shuffle", "dropout")
    saver_rank = 0

    def model_and_loader(self, plan: Plan) -> tuple[Any, Any]:
        model, _ = super().model_and_loader(replace(plan, seed=plan.seed + torch.distributed.get_rank()))
        dataset = plan.dataset()
        # The trainer calls set_epoch.
        sampler = torch.utils.data.DistributedSampler(dataset, shuffle=plan.shuffle, seed=plan.seed)
        loader = torch.utils.data.DataLoader(dataset, plan.batch_size, sampler=sampler)
        return DistributedDataParallel(model), loader


class Parallel(TorchParallel):
    supports = ("groups", "clip_norm", "accumulate", "unused")  # type: ignore[assignment]
    sharding = ""
    # ppe has no launcher, and torchrun is graded on torch.
    launch_command = ParallelPart.launch_command  # type: ignore[assignment]

    def __init__(self, setup: Setup) -> None:
        super().__init__("cpu")
        self._setup = setup

    def build(self, plan: ReplicaPlan) -> Replica:
        bare = super().build(replace(plan, alone=True))
        return bare if plan.alone else replace(bare, plan=plan, model=DistributedDataParallel(bare.model))

    def trainer(self) -> RankTrainer:
        return RankTrainer(self._setup)
