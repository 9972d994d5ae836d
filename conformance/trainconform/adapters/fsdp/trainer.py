"""The training loop of DCP's recipes, around a model that `fully_shard` has sharded."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DistributedSampler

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

    def batches_from(self, step: int) -> Iterator[Any]:
        sampler = DistributedSampler(self.dataset, shuffle=self.plan.shuffle, seed=self.plan.seed)
        loader = self.loader(sampler=sampler)
        first_epoch, read = divmod(step, len(loader))
        for epoch in count(first_epoch):
            sampler.set_epoch(epoch)
            yield from islice(loader, read if epoch == first_epoch else 0, None)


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
            batches = job.batches_from(app.step)
            while app.step < plan.steps:
                _update(job, app.step, next(batches))
                app.step += 1
                for hook in plan.hooks:
                    if app.step % hook.period == 0:
                        probe.fired(hook)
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
    torch.default_generator.manual_seed(hash((job.plan.seed, distributed.get_rank(), done)))
    job.loss(done, batch).backward()
    job.optimizer.step()
    job.optimizer.zero_grad()
    if job.scheduler:
        job.scheduler.step()
