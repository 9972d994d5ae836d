"""trainref's DataParallel and stage-2 sharding, on MPI."""

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import trainref
from trainconform.adapters import paddle_api
from trainconform.adapters.reference.device import read_on_device
from trainconform.adapters.reference.trainer import Trainer
from trainconform.backend import Array, Arrays, Batch, NotRun, ParallelPart, Plan, Probe, ReplicaPlan, World
from trainconform.harness import network

_NO_TCP = ("UCX_TLS=self,sm", "FI_PROVIDER=shm")
_NEEDS_MPI = "several ranks need mpi4py and mpiexec; install them with: pip install mpi4py mpich"


class Branching(trainref.nn.Layer):
    """A `Net` whose layer 1 can be left out."""

    def __init__(self, plan: ReplicaPlan) -> None:
        super().__init__()
        self.net = paddle_api.build_model(trainref, plan.net)

    def forward(self, values: Any, bypass: bool) -> Any:
        for name, layer in self.net.named_children():
            if not (bypass and name in ("dense1", "tanh2")):
                values = layer(values)
        return values


@dataclass
class Replica:
    net: Any
    model: Any
    optimizer: Any


class RankTrainer(Trainer):
    supports = ("hooks", "save_every", "keep", "resume", "shuffle", "dropout")

    def job(self, plan: Plan, probe: Probe) -> paddle_api.Job:
        job = super().job(plan, probe)
        dataset = plan.dataset()
        sampler = trainref.io.DistributedBatchSampler(dataset, plan.batch_size, shuffle=plan.shuffle)
        job.loader = trainref.io.DataLoader(dataset, batch_sampler=sampler)
        job.wrapped = trainref.DataParallel(job.model)
        return job


class Parallel(ParallelPart):
    supports = ("sharded", "groups", "clip_norm", "accumulate", "unused")
    sharding = 'stage 2, by group_sharded_parallel(level="os_g")'
    needs_launcher = True

    def __init__(self) -> None:
        folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        mpiexec = shutil.which("mpiexec", path=folders)
        if mpiexec is None or find_spec("mpi4py") is None:
            raise NotRun(_NEEDS_MPI)
        self._launcher = [mpiexec]
        # MPICH's mpiexec listens on every interface, whatever its options. Its other launcher uses no port.
        forker = Path(f"{mpiexec}.gforker")
        if forker.exists() and not network.is_private():
            self._launcher, self.loopback_only = ["env", *_NO_TCP, str(forker)], True

    def launch_command(self, world: World, script: str) -> list[str]:
        return [*self._launcher, "-n", str(world.size), sys.executable, script]

    def join(self, world: World, rank: int | None) -> int:
        trainref.distributed.init_parallel_env()
        return trainref.distributed.get_rank()

    def build(self, plan: ReplicaPlan) -> Replica:
        inner = Branching(plan)
        named = paddle_api.named_tensors(inner.net)
        groups = [
            {
                "params": [named[name] for name in group.names],
                "learning_rate": group.rate_factor,
                "weight_decay": group.weight_decay,
            }
            for group in plan.groups
        ]
        kind = trainref.optimizer.Adam if plan.optimizer == "adam" else trainref.optimizer.SGD
        clip = trainref.nn.ClipGradByGlobalNorm(plan.clip_norm) if plan.clip_norm else None
        optimizer = kind(plan.learning_rate, parameters=groups or inner.parameters(), grad_clip=clip)
        if plan.sharded:
            model, sharded, _ = trainref.distributed.group_sharded_parallel(inner, optimizer, level="os_g")
            return Replica(inner.net, model, sharded)
        return Replica(inner.net, inner if plan.alone else trainref.DataParallel(inner), optimizer)

    def read(self, replica: Replica) -> Arrays:
        return read_on_device(replica.net)

    def backward(self, replica: Replica, batches: Sequence[Batch]) -> None:
        for batch in batches:
            holds_back = batch is not batches[-1] and type(replica.model) is trainref.DataParallel
            with replica.model.no_sync() if holds_back else nullcontext():
                (_loss(replica, batch) / len(batches)).backward()

    def gradients(self, replica: Replica) -> dict[str, Array | None]:
        named = paddle_api.named_tensors(replica.net)
        return {name: None if each.grad is None else each.grad.numpy() for name, each in named.items()}

    def step(self, replica: Replica) -> None:
        replica.optimizer.step()
        replica.optimizer.clear_grad()

    def save(self, replica: Replica, folder: Path) -> None:
        states = {"model.pdparams": replica.model.state_dict(), "model.pdopt": replica.optimizer.state_dict()}
        if trainref.distributed.get_rank() == 0:
            for name, state in states.items():
                trainref.save(state, folder / name)

    def load(self, replica: Replica, folder: Path) -> None:
        replica.model.set_state_dict(trainref.load(folder / "model.pdparams"))
        replica.optimizer.set_state_dict(trainref.load(folder / "model.pdopt"))

    def minimize(self, replica: Replica, batch: Batch) -> None:
        replica.optimizer.minimize(_loss(replica, batch))

    def trainer(self) -> RankTrainer:
        return RankTrainer()


def _loss(replica: Replica, batch: Batch) -> Any:
    outputs = replica.model(trainref.to_tensor(batch.inputs), batch.bypass)
    return trainref.nn.functional.mse_loss(outputs, trainref.to_tensor(batch.targets))
