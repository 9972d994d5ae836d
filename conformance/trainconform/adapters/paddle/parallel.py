"""Paddle's DataParallel on gloo. Its rank 0 listens on every interface, so it needs a private network."""

import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import paddle

from trainconform.adapters import paddle_api
from trainconform.adapters.paddle import speech
from trainconform.adapters.paddle.trainer import RankTrainer
from trainconform.backend import Array, Arrays, Batch, NotRun, ParallelPart, ReplicaPlan, World


class _Bypassable(paddle.nn.Layer):  # type: ignore[misc]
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


class Parallel(ParallelPart):
    supports = ("sharded", "groups", "clip_norm", "accumulate", "unused")
    sharding = 'stage 2, by group_sharded_parallel(level="os_g")'

    def launch_command(self, world: World, script: str) -> list[str]:
        return [
            *(sys.executable, "-m", "paddle.distributed.launch", "--host=127.0.0.1"),
            *(f"--nproc_per_node={world.size}", f"--log_dir={world.folder}", script),
        ]

    def join(self, world: World, rank: int | None) -> int:
        if rank is not None:
            # What the launcher would set.
            *endpoints, store = (f"127.0.0.1:{port}" for port in world.ports)
            os.environ.update(
                PADDLE_MASTER=store,
                PADDLE_TRAINER_ID=str(rank),
                PADDLE_TRAINERS_NUM=str(world.size),
                PADDLE_CURRENT_ENDPOINT=endpoints[rank],
                PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
            )
        os.environ.update(PADDLE_DISTRI_BACKEND="gloo", GLOO_SOCKET_IFNAME="lo")
        paddle.distributed.init_parallel_env()
        return int(paddle.distributed.get_rank())

    def build(self, plan: ReplicaPlan) -> Replica:
        if plan.sharded:
            raise NotRun("Paddle's group_sharded_parallel needs a GPU, and the adapter runs on the CPU alone")
        layers = paddle_api.build_model(paddle, plan.net)
        model = _Bypassable(layers)
        if not plan.alone:
            model = paddle.DataParallel(model, find_unused_parameters=plan.unused)
        tensors = paddle_api.named_tensors(layers)
        groups = [
            {
                "params": [tensors[name] for name in group.names],
                "learning_rate": group.rate_factor,
                "weight_decay": group.weight_decay,
            }
            for group in plan.groups
        ]
        kind = paddle.optimizer.Adam if plan.optimizer == "adam" else paddle.optimizer.SGD
        clip = None if plan.clip_norm is None else paddle.nn.ClipGradByGlobalNorm(plan.clip_norm)
        optimizer = kind(plan.learning_rate, parameters=groups or model.parameters(), grad_clip=clip)
        return Replica(plan, layers, model, optimizer)

    def read(self, replica: Replica) -> Arrays:
        return paddle_api.read_model(replica.layers)

    def backward(self, replica: Replica, batches: Sequence[Batch]) -> None:
        for number, batch in enumerate(batches, 1):
            holds_back = number < len(batches) and not replica.plan.alone
            with replica.model.no_sync() if holds_back else nullcontext():
                outputs = replica.model(paddle.to_tensor(batch.inputs), batch.bypass)
                loss = paddle.nn.functional.mse_loss(outputs, paddle.to_tensor(batch.targets))
                (loss / len(batches)).backward()

    def gradients(self, replica: Replica) -> dict[str, Array | None]:
        tensors = paddle_api.named_tensors(replica.layers)
        return {name: None if each.grad is None else each.grad.numpy() for name, each in tensors.items()}

    def step(self, replica: Replica) -> None:
        replica.optimizer.step()
        replica.optimizer.clear_grad()

    def trainer(self) -> RankTrainer:
        return RankTrainer(speech.load())
