"""Training on several ranks."""

from abc import ABC
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from trainconform.adapters.paddle_like.model import build_model, named_tensors, read_model
from trainconform.adapters.paddle_like.trainer import TrainingJob
from trainconform.backend import Array, Arrays, Batch, Net, ParallelPart, Plan, ReplicaPlan


def spread_over_ranks(api: Any, job: TrainingJob, plan: Plan) -> TrainingJob:
    dataset = plan.dataset()
    sampler = api.io.DistributedBatchSampler(dataset, plan.batch_size, shuffle=plan.shuffle)
    job.loader = api.io.DataLoader(dataset, batch_sampler=sampler)
    job.wrapped = api.DataParallel(job.model)
    return job


@dataclass(frozen=True)
class Replica:
    net: Any
    model: Any
    """The net in its wrappers."""
    optimizer: Any


class BaseParallel(ParallelPart, ABC):
    api: Any
    supports = ("sharded", "groups", "clip_norm", "accumulate", "unused")
    sharding = 'stage 2, by group_sharded_parallel(level="os_g")'

    def branching(self, net: Net) -> Any:
        """A model whose layer 1 can be left out. Its layers are in `net`."""

        class Branching(self.api.nn.Layer):  # type: ignore[name-defined, misc]
            def forward(self, values: Any, bypass: bool) -> Any:
                for name, layer in self.net.named_children():
                    if not (bypass and name in ("dense1", "tanh2")):
                        values = layer(values)
                return values

        model = Branching()
        model.net = build_model(self.api, net)
        return model

    def optimizer(self, net: Any, plan: ReplicaPlan) -> Any:
        tensors = named_tensors(net)
        groups = [
            {
                "params": [tensors[name] for name in group.names],
                "learning_rate": group.rate_factor,
                "weight_decay": group.weight_decay,
            }
            for group in plan.groups
        ]
        kind = self.api.optimizer.Adam if plan.optimizer == "adam" else self.api.optimizer.SGD
        clip = None if plan.clip_norm is None else self.api.nn.ClipGradByGlobalNorm(plan.clip_norm)
        return kind(plan.learning_rate, parameters=groups or net.parameters(), grad_clip=clip)

    def read(self, replica: Replica) -> Arrays:
        return read_model(replica.net)

    def loss(self, replica: Replica, batch: Batch) -> Any:
        outputs = replica.model(self.api.to_tensor(batch.inputs), batch.bypass)
        return self.api.nn.functional.mse_loss(outputs, self.api.to_tensor(batch.targets))

    def backward(self, replica: Replica, batches: Sequence[Batch]) -> None:
        for number, batch in enumerate(batches, 1):
            skips_sync = number < len(batches) and type(replica.model) is self.api.DataParallel
            with replica.model.no_sync() if skips_sync else nullcontext():
                (self.loss(replica, batch) / len(batches)).backward()

    def gradients(self, replica: Replica) -> dict[str, Array | None]:
        tensors = named_tensors(replica.net)
        return {name: None if each.grad is None else each.grad.numpy() for name, each in tensors.items()}

    def step(self, replica: Replica) -> None:
        replica.optimizer.step()
        replica.optimizer.clear_grad()
