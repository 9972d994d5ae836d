"""A plain Accelerate loop. Unlike the shipped adapter's, it runs on 0.15, which does not name checkpoints."""

import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import accelerate

from trainconform.backend import (
    Arrays,
    Backend,
    Plan,
    Probe,
    Snapshot,
    TrainerPart,
    Unsupported,
    find_snapshots,
)
from trainconform.pytorch import Job


class Loop(TrainerPart):
    has_loop = False
    supports: Collection[str] = ("save_every", "keep", "resume", "precision")

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        if plan.precision == "float16":
            raise Unsupported("from 0.16 on, Accelerate ignores float16 on a CPU, which is another bug")
        accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16" if plan.precision else "no")
        job, directory, start = Job(plan, probe), Path(plan.directory), 0
        model, optimizer = accelerator.prepare(job.model, job.optimizer)
        self.register(accelerator, job)
        if plan.resume and (saved := self.snapshots(directory)):
            accelerator.load_state(saved[-1].path)
            start = saved[-1].step
        batches = list(job.loader())
        for done in range(start, plan.steps):
            accelerator.backward(job.loss(done, batches[done % len(batches)], model, average=self.average()))
            optimizer.step()
            optimizer.zero_grad()
            self.after_update()
            if plan.save_every and (done + 1) % plan.save_every == 0:
                self.save(accelerator, model, directory / f"step_{done + 1}")
                for old in self.snapshots(directory)[: -plan.keep] if plan.keep else []:
                    shutil.rmtree(old.path)
        return job.weights()

    def register(self, accelerator: Any, job: Job) -> None:
        """Add objects to what `save_state` saves."""

    def average(self) -> Any:
        return None

    def after_update(self) -> None:
        pass

    def save(self, accelerator: Any, model: Any, folder: Path) -> None:
        accelerator.save_state(folder)

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return find_snapshots(directory, r"step_(\d+)")


class ExportingLoop(Loop):
    def save(self, accelerator: Any, model: Any, folder: Path) -> None:
        super().save(accelerator, model, folder)
        accelerator.save(accelerator.unwrap_model(model).state_dict(), folder / "model.pt")


class Exporting(Backend):
    name = "accelerate"
    version = accelerate.__version__
    options = ("Each save also writes unwrap_model(model).state_dict(), as the quick tour advises.",)

    def trainer(self) -> Loop:
        return ExportingLoop()
