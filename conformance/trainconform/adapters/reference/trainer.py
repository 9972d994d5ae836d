"""trainref's Trainer and Snapshot."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

import trainref
from trainconform.adapters.paddle_like.model import read_state
from trainconform.adapters.paddle_like.trainer import BaseTrainer, TrainingJob, add_hooks
from trainconform.adapters.reference.device import read_on_device
from trainconform.backend import Arrays, LogRow, Plan, Probe
from trainref import training
from trainref.generators.references import Opaque


class _OutsideTheJob(Opaque):
    """Stands for the probe. A snapshot's search for generators would go through it into all of the suite."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._probe, name)


class Updater(training.StandardUpdater):
    """With `accumulate`, the updater itself steps the optimizer. It also casts, and scales the loss."""

    def __init__(self, job: TrainingJob, plan: Plan, probe: Probe) -> None:
        scaler = None
        if plan.loss_scale:
            scaler = trainref.amp.GradScaler(
                init_loss_scaling=plan.loss_scale.initial, incr_every_n_steps=plan.loss_scale.growth_interval
            )
        super().__init__(
            job.wrapped,
            job.optimizer,
            job.loader,
            accumulate=plan.accumulate,
            amp=plan.precision,
            scaler=scaler,
        )
        self._job, self._probe = job, probe
        self.average = None if plan.average is None else training.ExponentialMovingAverage(plan.average)

    def update_core(self, batch: Any) -> None:
        scale = self.scaler and self.scaler.get_scale()
        average = self.average and read_state(self._job.model, self.average.averaged_state_dict())
        self._job.loss(self.state.iteration, batch, loss_scale=scale, average=average).backward()
        training.report("score", self._probe.score)


class Trainer(BaseTrainer):
    api = trainref
    supports: Collection[str] = (
        *("epochs", "endless", "hooks", "cleanup", "log"),
        *("save_every", "keep", "resume", "keep_best", "save_on_error", "background"),
        *("shuffle", "workers", "dropout", "halve_every", "accumulate", "graph"),
        *("precision", "loss_scale", "average", "patience"),
    )

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        probe = cast("Probe", _OutsideTheJob(probe))
        job = self.job(plan, probe)
        updater = Updater(job, plan, probe)
        trainer = training.Trainer(updater, job.limit, out=plan.directory)
        add_hooks(trainer, plan.hooks, plan.cleanup, probe)
        if job.schedule:
            trainer.extend(lambda _: job.schedule.step(), name="schedule")
        if updater.average:
            trainer.extend(updater.average)
        if plan.patience is not None:
            trainer.extend(training.EarlyStopping("score", patience=plan.patience))
        if plan.log:
            trainer.extend(training.JsonLog())
        if plan.save_every:
            trainer.extend(self.snapshot(plan), trigger=(plan.save_every, "iteration"))
        trainer.run()
        return read_on_device(job.model)

    def job(self, plan: Plan, probe: Probe) -> TrainingJob:
        return TrainingJob(trainref, plan, probe, trainref.jit.to_static)

    def snapshot(self, plan: Plan) -> training.Snapshot:
        return training.Snapshot(
            max_size=-1 if plan.keep is None else plan.keep,
            snapshot_on_error=plan.save_on_error,
            keep_best="score" if plan.keep_best else None,
            background=plan.background,
        )

    def logs(self, directory: Path) -> list[list[LogRow]]:
        logs = (map(json.loads, path.read_text().splitlines()) for path in directory.glob("log*.jsonl"))
        return [[LogRow(line["iteration"], line["score"]) for line in log] for log in logs]
