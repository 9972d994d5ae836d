"""Lightning 2.0's Trainer with a CSVLogger.

It uses the pytorch-lightning package, since the lightning package then required a web and cloud stack.
"""

import csv
import os
from pathlib import Path
from typing import Any

import pytorch_lightning as lightning
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins.environments import LightningEnvironment

from trainconform.backend import Arrays, Backend, LogRow, Plan, Probe, Snapshot, TrainerPart, find_snapshots
from trainconform.pytorch import Job


class Module(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.net = job, job.model

    def training_step(self, batch: Any, _index: int) -> Any:
        loss = self.job.loss(self.global_step, batch)
        self.log("global_step", float(self.global_step), logger=False)
        if self.logger:
            self.logger.log_metrics({"score": self.job.probe.score}, self.global_step)
        return loss

    def configure_optimizers(self) -> Any:
        return self.job.optimizer


class Trainer(TrainerPart):
    supports = ("save_every", "keep", "resume", "log")

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        job, relative = Job(plan, probe), os.path.relpath(plan.directory)
        newest = ModelCheckpoint(
            plan.directory,
            "{step}",
            monitor="global_step",
            mode="max",
            save_top_k=-1 if plan.keep is None else plan.keep,
            save_last=True,
            every_n_train_steps=plan.save_every,
        )
        lightning.Trainer(
            accelerator="cpu",
            default_root_dir=plan.directory,
            max_steps=plan.steps,
            callbacks=[newest] if plan.save_every else [],
            enable_checkpointing=bool(plan.save_every),
            plugins=[LightningEnvironment()],
            logger=plan.log and CSVLogger(relative, flush_logs_every_n_steps=plan.save_every or 1),
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(Module(job), job.loader(), ckpt_path="last" if plan.resume else None)
        return job.weights()

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return find_snapshots(directory, r"step=(\d+)\.ckpt")

    def logs(self, directory: Path) -> list[list[LogRow]]:
        paths = sorted(directory.glob("lightning_logs/version_*/metrics.csv"))
        logs = (csv.DictReader(path.read_text().splitlines()) for path in paths)
        return [[LogRow(int(row["step"]), float(row["score"])) for row in log] for log in logs]


class RelativeLogFolder(Backend):
    name = "pytorch-lightning"
    version = lightning.__version__
    options = (
        'CSVLogger is given a relative path, as in its docs\' CSVLogger("logs").',
        "Each step calls logger.log_metrics, and the logger flushes as often as the job saves. With "
        "self.log, both releases log some steps twice after a restart, which is another bug.",
    )

    def trainer(self) -> Trainer:
        return Trainer()
