"""An Accelerator on each rank, on gloo. On the CPU, Accelerate does not shard."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate import DistributedDataParallelKwargs, InitProcessGroupKwargs

from trainconform.adapters.accelerate.accelerator import new_accelerator
from trainconform.adapters.accelerate.trainer import Progress, Shuffling, Trainer
from trainconform.adapters.torch.device import stay_on_loopback
from trainconform.adapters.torch.parallel import Parallel as TorchParallel
from trainconform.adapters.torch.parallel import Replica
from trainconform.backend import Batch, ParallelPart, Plan, Probe, ReplicaPlan, World


class RankTrainer(Trainer):
    """The hooks are the adapter's own. They only let the suite hold a rank before a save."""

    supports = ("hooks", "save_every", "keep", "resume", "shuffle", "dropout")

    def after_update(self, accelerator: Any, progress: Progress, plan: Plan, probe: Probe) -> None:
        for hook in plan.hooks:
            probe.fired(hook)
        super().after_update(accelerator, progress, plan, probe)


@dataclass(frozen=True)
class Prepared(Replica):
    accelerator: Any


class Parallel(TorchParallel):
    supports = ("groups", "clip_norm", "accumulate", "unused")  # type: ignore[assignment]
    sharding = ""
    # For several ranks on the CPU, `accelerate launch` needs mpirun.
    launch_command = ParallelPart.launch_command  # type: ignore[assignment]

    def __init__(self, shuffling: Shuffling) -> None:
        super().__init__("cpu")
        self._shuffling = shuffling

    def join(self, world: World, rank: int | None) -> int:
        """An Accelerator takes up a process group that exists, and so opens no TCP store.

        Its timeout is only for a group that it makes.
        """
        if self.timeout:
            stay_on_loopback()
            handlers = [InitProcessGroupKwargs("gloo", (world.folder / "store").as_uri(), self.timeout)]
        else:
            rank, handlers = super().join(world, rank), []
        os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
        os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world.size)))
        return int(new_accelerator(kwargs_handlers=handlers).process_index)

    def build(self, plan: ReplicaPlan) -> Replica:
        bare = super().build(replace(plan, alone=True))
        if plan.alone:
            return bare
        accelerator = new_accelerator(
            gradient_accumulation_steps=plan.accumulate,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=plan.unused)],
        )
        model, optimizer = accelerator.prepare(bare.model, bare.optimizer)
        return Prepared(plan, bare.layers, model, optimizer, accelerator)

    def backward(self, replica: Replica, batches: Sequence[Batch]) -> None:
        if not isinstance(replica, Prepared):
            super().backward(replica, batches)
            return
        for batch in batches:
            with replica.accelerator.accumulate(replica.model):
                outputs = replica.model(torch.tensor(batch.inputs), batch.bypass)
                replica.accelerator.backward(
                    torch.nn.functional.mse_loss(outputs, torch.tensor(batch.targets))
                )

    def step(self, replica: Replica) -> None:
        if not isinstance(replica, Prepared):
            super().step(replica)
            return
        if replica.plan.clip_norm is not None:
            replica.accelerator.clip_grad_norm_(replica.model.parameters(), replica.plan.clip_norm)
        replica.optimizer.step()
        replica.optimizer.zero_grad()

    def trainer(self) -> RankTrainer:
        return RankTrainer(self._shuffling)
