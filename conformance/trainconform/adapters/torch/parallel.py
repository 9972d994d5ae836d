"""Several ranks: DistributedDataParallel, torchrun, and FSDP with torch.distributed.checkpoint."""

import os
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from trainconform.adapters.torch.device import stay_on_loopback
from trainconform.adapters.torch.trainer import RankTrainer
from trainconform.backend import Array, Arrays, Batch, Missing, ParallelPart, ReplicaPlan, Unsupported, World
from trainconform.pytorch import build_model, named_tensors, read_weights, to_array, to_tensor

CLIPPING = "Clipping is a call of clip_grad_norm_ before the optimizer's step."


class _Bypassable(nn.Module):  # type: ignore[misc]
    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, values: Any, bypass: bool) -> Any:
        for name, layer in self.layers.named_children():
            if not (bypass and name in ("dense1", "tanh2")):
                values = layer(values)
        return values


@dataclass(frozen=True)
class Replica:
    plan: ReplicaPlan
    layers: Any
    model: Any
    """The layers in their wrapper."""
    optimizer: Any


class DataParallel(ParallelPart):
    """Replicated training. This is also the base for the frameworks that are built on torch."""

    supports: Collection[str] = ("groups", "clip_norm", "accumulate", "unused")
    loopback_only = True
    timeout: timedelta | None = None

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def set_timeout(self, seconds: int) -> None:
        self.timeout = timedelta(seconds=seconds)

    def join(self, world: World, rank: int | None) -> int:
        rank = int(os.environ["RANK"]) if rank is None else rank
        # NCCL refuses two ranks on one GPU.
        has_own_gpu = self._device == "cuda" and torch.cuda.device_count() >= world.size
        if has_own_gpu:
            torch.cuda.set_device(rank)
        stay_on_loopback()
        store = distributed.FileStore(str(world.folder / "store"), world.size)
        backend = "nccl" if has_own_gpu else "gloo"
        distributed.init_process_group(
            backend, store=store, rank=rank, world_size=world.size, timeout=self.timeout
        )
        return int(distributed.get_rank())

    def leave(self) -> None:
        distributed.destroy_process_group()

    def build(self, plan: ReplicaPlan) -> Replica:
        layers = build_model(plan.net, self._device)
        model = _Bypassable(layers)
        if not plan.alone:
            model = self.wrap(model, plan)
        # This must follow `wrap`, since fully_shard replaces the parameters.
        tensors = named_tensors(layers)
        groups = [
            {
                "params": [tensors[name] for name in group.names],
                "lr": plan.learning_rate * group.rate_factor,
                "weight_decay": group.weight_decay,
            }
            for group in plan.groups
        ]
        kind = torch.optim.Adam if plan.optimizer == "adam" else torch.optim.SGD
        return Replica(plan, layers, model, kind(groups or model.parameters(), plan.learning_rate))

    def wrap(self, model: Any, plan: ReplicaPlan) -> Any:
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=plan.unused)

    def read(self, replica: Replica) -> Arrays:
        return read_weights(replica.layers, self._device)

    def no_sync(self, replica: Replica) -> Any:
        return replica.model.no_sync()

    def backward(self, replica: Replica, batches: Sequence[Batch]) -> None:
        for number, batch in enumerate(batches, 1):
            with self.no_sync(replica) if number < len(batches) and not replica.plan.alone else nullcontext():
                outputs = replica.model(to_tensor(batch.inputs, self._device), batch.bypass)
                loss = nn.functional.mse_loss(outputs, to_tensor(batch.targets, self._device))
                (loss / len(batches)).backward()

    def gradients(self, replica: Replica) -> dict[str, Array | None]:
        return {
            name: None if each.grad is None else to_array(each.grad, self._device).T
            for name, each in named_tensors(replica.layers).items()
        }

    def step(self, replica: Replica) -> None:
        if replica.plan.clip_norm is not None:
            nn.utils.clip_grad_norm_(replica.model.parameters(), replica.plan.clip_norm)
        replica.optimizer.step()
        replica.optimizer.zero_grad()


class Sharded(DataParallel):
    """Adds sharded replicas, and their files."""

    supports = ("sharded", *DataParallel.supports)
    fsdp_settings: Mapping[str, Any] = {}

    def wrap(self, model: Any, plan: ReplicaPlan) -> Any:
        if not plan.sharded:
            return super().wrap(model, plan)
        if self._device == "cuda" and distributed.get_backend() != "nccl":
            raise Missing(f"FSDP on cuda needs NCCL, and so {distributed.get_world_size()} GPUs")
        mesh = init_device_mesh(self._device, (distributed.get_world_size(),))
        # A layer that is sharded separately has its own collectives, so no rank may skip it.
        layers = [] if plan.unused else [each for each in model.modules() if isinstance(each, nn.Linear)]
        for module in [*layers, model]:
            fully_shard(module, mesh=mesh, **self.fsdp_settings)
        if plan.unused:
            model.set_reduce_scatter_unused_params(True)
        return model

    def read(self, replica: Replica) -> Arrays:
        return gather_weights(replica.layers, self._device) if replica.plan.sharded else super().read(replica)

    def no_sync(self, replica: Replica) -> Any:
        return _no_fsdp_sync(replica.model) if replica.plan.sharded else super().no_sync(replica)

    def save(self, replica: Replica, folder: Path) -> None:
        checkpoint.save(_state_of(replica), checkpoint_id=folder)

    def load(self, replica: Replica, folder: Path) -> None:
        state = _state_of(replica)
        checkpoint.load(state, checkpoint_id=folder)
        set_state_dict(
            replica.model,
            replica.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


class Parallel(Sharded):
    """Adds torchrun, which is graded only on torch itself."""

    sharding = "stage 2, by FSDP's fully_shard(reshard_after_forward=False)"
    fsdp_settings: Mapping[str, Any] = {"reshard_after_forward": False}

    def launch_command(self, world: World, script: str) -> list[str]:
        """torchrun, without its two TCP stores, which would listen on every interface."""
        return [
            *("env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", sys.executable, "-m", "torch.distributed.run"),
            *("--nnodes=1", f"--nproc-per-node={world.size}", "--local-addr=127.0.0.1"),
            *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={world.folder}/agent"),
            script,
        ]

    def trainer(self) -> RankTrainer:
        if self._device != "cpu":
            raise Unsupported("the adapter's training loop runs only on the CPU", lacking_in="adapter")
        return RankTrainer()


def gather_weights(layers: Any, device: str = "cpu") -> Arrays:
    """The whole weights of a sharded model. Every rank must call this."""
    return {name: to_array(each.full_tensor(), device).T for name, each in named_tensors(layers).items()}


def _state_of(replica: Replica) -> dict[str, Any]:
    model, optimizer = get_state_dict(replica.model, replica.optimizer)
    return {"model": model, "optimizer": optimizer}


@contextmanager
def _no_fsdp_sync(model: Any) -> Iterator[None]:
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)
