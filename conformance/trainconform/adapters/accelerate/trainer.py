"""The loop of Accelerate's guide to checkpointing, with `save_state` and `load_state`."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration, set_seed

from trainconform.backend import Arrays, Net, Plan, Probe, Snapshot, TrainerPart
from trainconform.pytorch import Job, build_model, read_weights

_PRECISIONS = {None: None, "float16": "fp16", "bfloat16": "bf16"}


@dataclass
class Progress:
    """Accelerate does not restore these counters itself, but it saves any registered object."""

    updates: int = 0
    batches: int = 0
    saves: int = 0

    def state_dict(self) -> dict[str, int]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)


@dataclass(frozen=True)
class Setup:
    seedable_sampler: bool = False
    own_generator: bool = False
    """Give the loader a generator, so that it does not draw from the one that dropout uses."""


class Trainer(TrainerPart):
    has_loop = False
    supports: Collection[str] = (
        *("save_every", "keep", "resume"),
        *("shuffle", "workers", "dropout", "halve_every", "accumulate", "precision"),
    )

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        accelerator = Accelerator(
            cpu=True,
            mixed_precision=_PRECISIONS[plan.precision],
            project_config=ProjectConfiguration(
                plan.directory, automatic_checkpoint_naming=True, total_limit=plan.keep
            ),
            gradient_accumulation_steps=plan.accumulate,
            dataloader_config=DataLoaderConfiguration(use_seedable_sampler=self._setup.seedable_sampler),
        )
        set_seed(plan.seed)
        job, progress = Job(plan, probe), Progress()
        generator = torch.Generator().manual_seed(plan.seed) if self._setup.own_generator else None
        # Accelerate then has a scheduler's file in every checkpoint, as in its guide.
        schedule = job.scheduler or torch.optim.lr_scheduler.StepLR(job.optimizer, 1, 1)
        model, optimizer, schedule, loader = accelerator.prepare(
            job.model, job.optimizer, schedule, job.loader(generator=generator)
        )
        accelerator.register_for_checkpointing(progress)
        if plan.resume and any(Path(plan.directory).glob("checkpoints/*")):
            accelerator.load_state()
            accelerator.project_configuration.iteration = progress.saves
        batches = _batches_from(progress.batches, accelerator, loader)
        while progress.updates < plan.steps:
            batch = next(batches)
            with accelerator.accumulate(model):
                accelerator.backward(job.loss(progress.updates, batch, model))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            progress.batches += 1
            if accelerator.sync_gradients:
                progress.updates += 1
                probe.stepped()
                self.after_update(accelerator, progress, plan, probe)
        return job.weights()

    def after_update(self, accelerator: Any, progress: Progress, plan: Plan, probe: Probe) -> None:
        if plan.save_every and progress.updates % plan.save_every == 0:
            progress.saves += 1
            accelerator.save_state()

    def snapshots(self, directory: Path) -> list[Snapshot]:
        """Folders are named by the count of saves, so the step is read from the `Progress` in them."""
        found = []
        for folder in directory.glob("checkpoints/*"):
            if re.fullmatch(r"checkpoint_\d+", folder.name):
                with suppress(OSError, EOFError, RuntimeError, UnpicklingError):
                    found.append(Snapshot(torch.load(folder / "custom_checkpoint_0.pkl")["updates"], folder))
        return found

    def weights(self, snapshot: Snapshot) -> Arrays:
        accelerator, model = Accelerator(cpu=True), build_model(Net())
        accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        accelerator.register_for_checkpointing(Progress())
        accelerator.load_state(str(snapshot.path))
        return read_weights(model)


def _batches_from(position: int, accelerator: Any, loader: Any) -> Iterator[Any]:
    epoch, skipped = divmod(position, len(loader))
    while True:
        loader.set_epoch(epoch)
        yield from accelerator.skip_first_batches(loader, skipped) if skipped else loader
        epoch, skipped = epoch + 1, 0
