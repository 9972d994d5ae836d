"""`ignite.distributed` on gloo: its wrappers, and an engine on each rank."""

import os
from dataclasses import replace
from typing import Any

from ignite import distributed
from ignite.engine import Events

from trainconform.adapters.common import RANK_TRAINER_SUPPORTS
from trainconform.adapters.ignite.trainer import Setup, Trainer
from trainconform.adapters.torch.device import stay_on_loopback
from trainconform.adapters.torch.parallel import DataParallel, Replica
from trainconform.backend import ReplicaPlan, World
from trainconform.pytorch import Job


class RankTrainer(Trainer):
    supports = (*RANK_TRAINER_SUPPORTS, "accumulate", "precision", "loss_scale")

    def loader(self, job: Job, engine: Any) -> Any:
        # auto_dataloader divides the batch among the ranks.
        batch_size = job.plan.batch_size * distributed.get_world_size()
        loader = distributed.auto_dataloader(job.dataset, batch_size=batch_size, shuffle=job.plan.shuffle)
        engine.add_event_handler(
            Events.EPOCH_STARTED, lambda: loader.sampler.set_epoch(engine.state.epoch - 1)
        )
        return loader


class Parallel(DataParallel):
    """It has no launcher: Ignite's `spawn` takes a function, not a script."""

    supports = ("unused",)

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup

    def join(self, world: World, rank: int | None) -> int:
        if self.timeout:
            stay_on_loopback()
            store = (world.folder / "store").as_uri()
            distributed.initialize(
                "gloo", init_method=store, rank=rank, world_size=world.size, timeout=self.timeout
            )
        else:
            os.environ["LOCAL_RANK"] = str(super().join(world, rank))
        return int(distributed.get_rank())

    def build(self, plan: ReplicaPlan) -> Replica:
        bare = super().build(replace(plan, alone=True))
        if plan.alone:
            return bare
        model = distributed.auto_model(bare.model, find_unused_parameters=plan.unused)
        return Replica(plan, bare.layers, model, distributed.auto_optim(bare.optimizer))

    def trainer(self) -> RankTrainer:
        return RankTrainer(self._setup)
