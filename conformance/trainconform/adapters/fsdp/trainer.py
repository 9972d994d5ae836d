"""The training loop of DCP's recipes, around a model that `fully_shard` has sharded."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from trainconform.adapters.fsdp.checkpoints import (
    AppState,
    CheckpointError,
    Checkpoints,
    Setup,
    find_folders,
    plain_errors,
    read_entry,
)
from trainconform.adapters.torch.device import stay_on_loopback
from trainconform.adapters.torch.parallel import gather_weights
from trainconform.adapters.torch_loop import fire_hooks, steps_from
from trainconform.backend import Arrays, Net, Plan, Probe, Snapshot, TrainerPart
from trainconform.pytorch import Job, build_model, read_weights


class _ShardedJob(Job):
    def __init__(self, plan: Plan, probe: Probe) -> None:
        super().__init__(plan, probe)
        mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
        for module in [*(layer for layer in self.model if isinstance(layer, nn.Linear)), self.model]:
            fully_shard(module, mesh=mesh)
        # fully_shard has replaced the parameters.
        self.optimizer = torch.optim.Adam(self.model.parameters(), plan.learning_rate)

    def weights(self) -> Arrays:
        return gather_weights(self.model)


class Trainer(TrainerPart):
    """One rank's part of a job. The hooks are the adapter's, so that the suite can pause it before a save."""

    has_loop = False
    supports: Collection[str] = (
        *("save_every", "resume", "background"),
        *("hooks", "shuffle", "dropout", "halve_every"),
    )

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.one_slot, self.keeps_all = not setup.folder_per_step, setup.folder_per_step

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        job = _ShardedJob(plan, probe)
        app = AppState(job)
        checkpoints = Checkpoints(plan, app, self._setup)
        with plain_errors():
            if plan.resume:
                checkpoints.load_newest()
            for batch in steps_from(app.step, job):
                _update(job, app.step, batch)
                app.step += 1
                fire_hooks(app.step, job)
                if plan.save_every and app.step % plan.save_every == 0:
                    checkpoints.save()
            checkpoints.finish()
        return job.weights()

    def snapshots(self, directory: Path) -> list[Snapshot]:
        found = []
        for step, path, has_metadata in find_folders(str(directory)):
            if has_metadata:
                with suppress(CheckpointError):
                    found.append(Snapshot(step or read_entry(path, "step", 0), Path(path)))
        return found

    def weights(self, snapshot: Snapshot) -> Arrays:
        return read_weights(read_entry(str(snapshot.path), "model", build_model(Net()).state_dict()))


class OneRankTrainer(Trainer):
    def train(self, plan: Plan, probe: Probe) -> Arrays:
        stay_on_loopback()
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        weights = super().train(plan, probe)
        distributed.destroy_process_group()
        return weights


def _update(job: Job, done: int, batch: Any) -> None:
    job.loss(done, batch).backward()
    job.optimizer.step()
    job.optimizer.zero_grad()
    if job.scheduler:
        job.scheduler.step()
