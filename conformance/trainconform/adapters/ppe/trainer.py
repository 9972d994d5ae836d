"""`ppe.engine.create_trainer`, with its own training step, triggers and extensions."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_pfn_extras as ppe
import torch
from pytorch_pfn_extras.training import extensions, make_extension, triggers

from trainconform.backend import Arrays, LogRow, Plan, Probe, Snapshot, TrainerPart, find_snapshots
from trainconform.pytorch import Job, read_weights


class _WithLoss(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """The trainer calls its model with a batch, and runs backward from what that returns."""

    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, inputs: Any, targets: Any) -> Any:
        return Job.criterion(self.layers(inputs), targets)


@dataclass(frozen=True)
class Setup:
    suffix: str = ""
    distributed_sampler: bool = False
    """Use a DistributedSampler in place of shuffle=True. The trainer calls its set_epoch."""
    fail_on_non_number: bool = False
    background_writer: Any = ppe.writing.ProcessWriter


class Trainer(TrainerPart):
    supports: Collection[str] = (
        *(
            "epochs",
            "endless",
            "hooks",
            "cleanup",
            "shuffle",
            "workers",
            "dropout",
            "halve_every",
            "precision",
        ),
        *("save_every", "keep", "resume", "keep_best", "save_on_error", "background", "log", "patience"),
    )
    saver_rank: int | None = None

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        job = Job(plan, probe)
        model, loader = self.model_and_loader(job)

        class Logic(ppe.handler.Logic):  # type: ignore[misc, unused-ignore]
            def train_step(self, models: Any, optimizers: Any, index: int, batch: Any) -> Any:
                pair = job.report(trainer.iteration, batch)
                ppe.reporting.report({"score": probe.score})
                return super().train_step(models, optimizers, index, pair)

        limit: Any = (plan.epochs, "epoch") if plan.epochs else (plan.steps, "iteration")
        if plan.patience:
            limit = triggers.EarlyStoppingTrigger(monitor="score", patience=plan.patience, max_trigger=limit)
        options = {}
        if plan.precision:
            options["autocast"] = {"device_type": "cpu", "dtype": getattr(torch, plan.precision)}
        trainer: Any = ppe.engine.create_trainer(
            ppe.to(model, "cpu"),
            job.optimizer,
            0,
            stop_trigger=limit,
            out_dir=plan.directory,
            logic=Logic(),
            options=options,
        )
        self._add_extensions(trainer, job)
        if plan.save_every:
            self._add_snapshots(trainer, plan)
        trainer.run(loader, train_len=plan.batches_per_epoch if plan.endless else None)
        return job.weights()

    def model_and_loader(self, job: Job) -> tuple[Any, Any]:
        plan, order = job.plan, {}
        torch.manual_seed(plan.seed)
        if self._setup.distributed_sampler and not plan.endless:
            order["sampler"] = torch.utils.data.DistributedSampler(job.dataset, 1, 0, plan.shuffle, plan.seed)
        return _WithLoss(job.model), job.loader(**order)

    def _add_extensions(self, trainer: Any, job: Job) -> None:
        plan, probe = job.plan, job.probe
        if job.scheduler:
            trainer.extend(extensions.LRScheduler(job.scheduler, trigger=(1, "iteration")))
        for hook in plan.hooks:
            trainer.extend(lambda _, each=hook: probe.fired(each), hook.name, (hook.period, hook.unit))
        if plan.cleanup:
            declare = make_extension(
                on_error=lambda *_: probe.on_error(), finalizer=lambda _: probe.on_finalize()
            )
            trainer.extend(declare(lambda _: None), "cleanup")
        if self._setup.fail_on_non_number:
            trainer.extend(extensions.FailOnNonNumber())
        if plan.log:
            trainer.extend(extensions.LogReport(trigger=(1, "iteration")))

    def _add_snapshots(self, trainer: Any, plan: Plan) -> None:
        due = (plan.save_every, "iteration")
        if plan.keep_best:
            trainer.extend(
                extensions.snapshot(filename="best"), "best", triggers.MinValueTrigger("score", due)
            )
        regular = extensions.snapshot(
            filename="snapshot_iter_{.iteration}" + self._setup.suffix,
            n_retains=-1 if plan.keep is None else plan.keep,
            autoload=plan.resume,
            snapshot_on_error=plan.save_on_error,
            writer=self._setup.background_writer(out_dir=plan.directory) if plan.background else None,
            saver_rank=self.saver_rank,
        )
        trainer.extend(regular, "snapshot", due)

    def snapshots(self, directory: Path) -> list[Snapshot]:
        pattern = r"snapshot_iter_(\d+)" + re.escape(self._setup.suffix)
        best = [Snapshot(torch.load(path)["_start_iteration"], path) for path in directory.glob("best")]
        return find_snapshots(directory, pattern) + best

    def logs(self, directory: Path) -> list[list[LogRow]]:
        logs = (json.loads(path.read_text()) for path in directory.glob("log"))
        return [[LogRow(row["iteration"], row["score"]) for row in log] for log in logs]

    def weights(self, snapshot: Snapshot) -> Arrays:
        return read_weights(torch.load(snapshot.path)["models"]["main"])
