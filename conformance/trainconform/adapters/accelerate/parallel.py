"""An Accelerator on each rank, on gloo. On the CPU, Accelerate does not shard."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs

from trainconform.adapters.accelerate.trainer import Progress, Setup, Trainer
from trainconform.adapters.common import RANK_TRAINER_SUPPORTS
from trainconform.adapters.torch.device import stay_on_loopback
from trainconform.adapters.torch.parallel import DataParallel, Replica
from trainconform.backend import Batch, Plan, Probe, ReplicaPlan, World


class RankTrainer(Trainer):
    """Accelerate has no hooks. These are the adapter's, so that the suite can pause a rank before a save."""

    supports = RANK_TRAINER_SUPPORTS

    def after_update(self, accelerator: Any, progress: Progress, plan: Plan, probe: Probe) -> None:
        for hook in plan.hooks:
            probe.fired(hook)
        super().after_update(accelerator, progress, plan, probe)


@dataclass(frozen=True)
class PreparedReplica(Replica):
    accelerator: Any


class Parallel(DataParallel):
    """It has no launcher: for several ranks on the CPU, `accelerate launch` needs mpirun."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup

    def join(self, world: World, rank: int | None) -> int:
        """An Accelerator reuses an existing process group, and then opens no TCP store.

        Its timeout applies only to a group that it creates itself.
        """
        if self.timeout:
            stay_on_loopback()
            handlers = [InitProcessGroupKwargs("gloo", (world.folder / "store").as_uri(), self.timeout)]
        else:
            rank, handlers = super().join(world, rank), []
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world.size)))
        return int(Accelerator(cpu=True, kwargs_handlers=handlers).process_index)

    def build(self, plan: ReplicaPlan) -> Replica:
        bare = super().build(replace(plan, alone=True))
        if plan.alone:
            return bare
        accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=plan.accumulate,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=plan.unused)],
        )
        model, optimizer = accelerator.prepare(bare.model, bare.optimizer)
        return PreparedReplica(plan, bare.layers, model, optimizer, accelerator)

    def backward(self, replica: Replica, batches: Sequence[Batch]) -> None:
        if not isinstance(replica, PreparedReplica):
            super().backward(replica, batches)
            return
        for batch in batches:
            with replica.accelerator.accumulate(replica.model):
                outputs = replica.model(torch.tensor(batch.inputs), batch.bypass)
                replica.accelerator.backward(
                    torch.nn.functional.mse_loss(outputs, torch.tensor(batch.targets))
                )

    def step(self, replica: Replica) -> None:
        if not isinstance(replica, PreparedReplica):
            super().step(replica)
            return
        if replica.plan.clip_norm is not None:
            replica.accelerator.clip_grad_norm_(replica.model.parameters(), replica.plan.clip_norm)
        replica.optimizer.step()
        replica.optimizer.zero_grad()

    def trainer(self) -> RankTrainer:
        return RankTrainer(self._setup)
