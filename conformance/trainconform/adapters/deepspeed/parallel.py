"""DeepSpeed's engine on each rank, on gloo: ZeRO stage 0 for plain replicas, and stage 2 for sharded ones."""

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from deepspeed import comm
from deepspeed.launcher.runner import encode_world_info

from trainconform.adapters.deepspeed import universal
from trainconform.adapters.deepspeed.engine import ZERO_STAGE, initialize, join
from trainconform.adapters.deepspeed.trainer import Trainer
from trainconform.adapters.torch.parallel import DataParallel, Replica
from trainconform.backend import Batch, ReplicaPlan, World


class Parallel(DataParallel):
    """A replica's `model` is its engine."""

    supports = ("sharded", *DataParallel.supports)
    sharding = f"stage {ZERO_STAGE}, by ZeRO"

    def launch_command(self, world: World, script: str) -> list[str]:
        """What the `deepspeed` command runs on each machine. That command would first look for a hostfile."""
        ranks = encode_world_info({"localhost": list(range(world.size))})
        launcher = (sys.executable, "-m", "deepspeed.launcher.launch")
        return [*launcher, f"--world_info={ranks}", "--no_local_rank", script]

    def join(self, world: World, rank: int | None) -> int:
        self._world = world
        join(world, int(os.environ["RANK"]) if rank is None else rank, self.timeout)
        return int(comm.get_rank())

    def leave(self) -> None:
        comm.destroy_process_group()

    def build(self, plan: ReplicaPlan, **settings: Any) -> Replica:
        bare = super().build(replace(plan, alone=True))
        if plan.alone:
            return bare
        engine = initialize(
            bare.model,
            bare.optimizer,
            gradient_accumulation_steps=plan.accumulate,
            gradient_clipping=plan.clip_norm or 0.0,
            zero_optimization={"stage": ZERO_STAGE if plan.sharded else 0},
            zero_allow_untested_optimizer=plan.optimizer == "sgd",
            **settings,
        )
        return Replica(plan, bare.layers, engine, bare.optimizer)

    def backward(self, replica: Replica, batches: Sequence[Batch]) -> None:
        if replica.plan.alone:
            super().backward(replica, batches)
            return
        engine = replica.model
        for number, batch in enumerate(batches, 1):
            outputs = engine(torch.tensor(batch.inputs), batch.bypass)
            engine.backward(torch.nn.functional.mse_loss(outputs, torch.tensor(batch.targets)))
            # The engine counts batches in `step`, and updates only at the last.
            if number < len(batches):
                engine.step()

    def step(self, replica: Replica) -> None:
        if replica.plan.alone:
            super().step(replica)
        else:
            replica.model.step()

    def save(self, replica: Replica, folder: Path) -> None:
        replica.model.save_checkpoint(str(folder))

    def load(self, replica: Replica, folder: Path) -> None:
        if (size := universal.saved_by(folder)) != self._world.size:
            converted = self._world.folder / f"converted-from-{size}"
            if comm.get_rank() == 0:
                universal.convert(folder, converted)
            comm.barrier()
            # An engine takes this setting only when it is made, so the replica gets a new one.
            vars(replica).update(vars(self.build(replica.plan, checkpoint={"load_universal": True})))
            folder = converted
        replica.model.load_checkpoint(str(folder))

    def trainer(self) -> Trainer:
        return Trainer()
