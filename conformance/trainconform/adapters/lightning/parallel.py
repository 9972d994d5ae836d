"""Lightning's DDP strategy: replicas by Fabric, and whole jobs by the Trainer."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import lightning
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy
from lightning.pytorch.callbacks import LambdaCallback
from torch import distributed
from torch.utils.data import DistributedSampler

from trainconform.adapters.lightning.trainer import Setup, Trainer
from trainconform.adapters.torch.device import stay_on_loopback
from trainconform.adapters.torch.parallel import DataParallel, Replica
from trainconform.backend import Batch, Hook, Plan, Probe, ReplicaPlan, World
from trainconform.pytorch import Job, build_model, to_tensor


def _store_on_loopback(world: World, rank: int) -> Any:
    """Point all ranks at a TCP store on loopback, as torchrun would. On rank 0, start and return it."""
    host, port = "127.0.0.1", world.ports[-1]
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if rank:
        return None
    listener = socket.create_server((host, port)).detach()
    return distributed.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)


class RankTrainer(Trainer):
    supports = (*Trainer.supports, "hooks")

    def placement(self) -> dict[str, Any]:
        return {"accelerator": "cpu", "strategy": "ddp", "devices": distributed.get_world_size()}

    def loader(self, job: Job, **settings: Any) -> Any:
        """The sampler that Lightning adds always shuffles."""
        if not job.plan.shuffle:
            settings["sampler"] = DistributedSampler(job.dataset, shuffle=False)
        return super().loader(job, **settings)

    def callbacks(self, plan: Plan, probe: Probe) -> list[Any]:
        """Clauses on ranks ask only for hooks after every step."""

        def after_each_step(hook: Hook) -> Any:
            return LambdaCallback(on_train_batch_end=lambda *_: probe.fired(hook))

        return [*map(after_each_step, plan.hooks), *super().callbacks(plan, probe)]


@dataclass(frozen=True)
class FabricReplica(Replica):
    fabric: Any


class Parallel(DataParallel):
    supports = ("clip_norm", "accumulate")

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup

    def join(self, world: World, rank: int | None) -> int:
        assert rank is not None
        # LOCAL_RANK tells Lightning that the ranks exist. It then takes over their process group, and
        # does not open its TCP store, which would listen on every interface.
        os.environ["LOCAL_RANK"] = str(rank)
        stay_on_loopback()
        strategy: Any = "ddp"
        if self.timeout:
            # The timeout applies only to a group that Lightning creates itself.
            strategy, self._store = DDPStrategy(timeout=self.timeout), _store_on_loopback(world, rank)
        else:
            super().join(world, rank)
        self._fabric = lightning.Fabric(
            accelerator="cpu", strategy=strategy, devices=world.size, plugins=LightningEnvironment()
        )
        self._fabric.launch()
        return int(self._fabric.global_rank)

    def build(self, plan: ReplicaPlan) -> Replica:
        fabric = self._fabric
        if plan.alone:
            fabric = lightning.Fabric(accelerator="cpu", devices=1, plugins=LightningEnvironment())
        layers = build_model(plan.net, "cpu")
        kind = torch.optim.Adam if plan.optimizer == "adam" else torch.optim.SGD
        model, optimizer = fabric.setup(layers, kind(layers.parameters(), plan.learning_rate))
        return FabricReplica(plan, layers, model, optimizer, fabric)

    def backward(self, replica: Any, batches: Sequence[Batch]) -> None:
        for number, batch in enumerate(batches, 1):
            with replica.fabric.no_backward_sync(replica.model, enabled=number < len(batches)):
                outputs = replica.model(to_tensor(batch.inputs, "cpu"))
                loss = torch.nn.functional.mse_loss(outputs, to_tensor(batch.targets, "cpu"))
                replica.fabric.backward(loss / len(batches))

    def step(self, replica: Any) -> None:
        if replica.plan.clip_norm is not None:
            replica.fabric.clip_gradients(replica.model, replica.optimizer, max_norm=replica.plan.clip_norm)
        replica.optimizer.step()
        replica.optimizer.zero_grad()

    def trainer(self) -> RankTrainer:
        return RankTrainer(self._setup)
