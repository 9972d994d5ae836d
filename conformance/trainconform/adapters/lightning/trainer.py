"""Lightning's Trainer and ModelCheckpoint."""

import csv
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import lightning
from fsspec.core import url_to_fs
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision, TorchCheckpointIO
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.optim.swa_utils import get_ema_avg_fn
from torch.utils.data import DataLoader

from trainconform.adapters.lightning.module import Module, ValidatedModule
from trainconform.adapters.torch.loader import stateful_loader_class
from trainconform.adapters.torch.trainer import grad_scaler
from trainconform.backend import Arrays, LogRow, Plan, Probe, Snapshot, TrainerPart, Unsupported
from trainconform.pytorch import Job, read_weights

_PRECISIONS: dict[str, Any] = {"float16": "16-mixed", "bfloat16": "bf16-mixed"}


@dataclass(frozen=True)
class Setup:
    stateful_loader: bool = False
    save_on_exception: bool = False
    save_last: Literal[True, "link"] = True
    seeds_workers: bool = False
    detect_anomaly: bool = False
    saves_after_validation: bool = False
    resumes_by_url: bool = False


class Trainer(TrainerPart):
    supports: Collection[str] = (
        *("epochs", "endless", "save_every", "keep", "resume", "keep_best", "background", "log"),
        *("shuffle", "workers", "dropout", "halve_every", "accumulate", "save_on_error"),
        *("precision", "loss_scale", "average", "patience"),
    )

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        lightning.seed_everything(plan.seed, workers=self._setup.seeds_workers)
        job = Job(plan, probe)
        trainer = lightning.Trainer(
            default_root_dir=plan.directory,
            max_epochs=plan.epochs,
            max_steps=-1 if plan.epochs else plan.steps,
            accumulate_grad_batches=plan.accumulate,
            precision=_PRECISIONS[plan.precision] if plan.precision and not plan.loss_scale else None,
            callbacks=self.callbacks(plan, probe),
            enable_checkpointing=bool(plan.save_every),
            plugins=_plugins(plan),
            logger=plan.log and CSVLogger(plan.directory),
            log_every_n_steps=1,
            detect_anomaly=self._setup.detect_anomaly,
            enable_progress_bar=False,
            enable_model_summary=False,
            **self.placement(),
        )
        trainer.fit(
            ValidatedModule(job) if plan.patience else Module(job),
            plan.endless_batches() if plan.endless else self.loader(job),
            DataLoader([0]) if plan.patience else None,
            ckpt_path=self.to_resume_from(plan) if plan.resume else None,
        )
        return job.weights()

    def to_resume_from(self, plan: Plan) -> str | None:
        if not self._setup.resumes_by_url:
            return "last"
        last = f"{plan.directory}/last.ckpt"
        return last if url_to_fs(last)[0].exists(last) else None

    def placement(self) -> dict[str, Any]:
        return {"accelerator": "cpu"}

    def callbacks(self, plan: Plan, probe: Probe) -> list[Any]:
        callbacks = [self.early_stopping(plan)] if plan.patience else []
        callbacks += [_averaging(plan.average)] if plan.average else []
        if probe.is_timed and plan.save_every:
            callbacks += [LambdaCallback(on_train_batch_end=lambda *_: probe.stepped())]
        return callbacks + (self.checkpoints(plan) if plan.save_every else [])

    def early_stopping(self, plan: Plan) -> Any:
        options: dict[str, Any] = {"patience": plan.patience}
        # A job that ends within its first epoch has no score, for which strict=True raises an error.
        options |= {} if plan.epochs or plan.steps >= plan.batches_per_epoch else {"strict": False}
        options |= {"check_on_train_epoch_end": False} if self._setup.saves_after_validation else {}
        return EarlyStopping("val_score", **options)

    def loader(self, job: Job, **settings: Any) -> Any:
        return job.loader(stateful_loader_class() if self._setup.stateful_loader else DataLoader, **settings)

    def by_steps(self, plan: Plan) -> dict[str, Any]:
        return {"dirpath": plan.directory, "every_n_train_steps": plan.save_every}

    def checkpoints(self, plan: Plan) -> list[Any]:
        options = self.by_steps(plan)
        options |= {"save_on_train_epoch_end": False} if self._setup.saves_after_validation else {}
        best = [ModelCheckpoint(filename="best-{step}", monitor="score", **options)] if plan.keep_best else []
        options |= {"save_on_exception": True} if plan.save_on_error or self._setup.save_on_exception else {}
        keep = -1 if plan.keep is None else plan.keep
        newest = ModelCheckpoint(
            monitor="global_step", mode="max", save_top_k=keep, save_last=self._setup.save_last, **options
        )
        # In this order, last.ckpt records what the other callback did at the same step.
        return [*best, newest]

    def snapshots(self, directory: Path) -> list[Snapshot]:
        named = (re.search(r"step=(\d+)", path.name) for path in directory.glob("*.ckpt"))
        found = [Snapshot(int(name[1]), directory / name.string) for name in named if name]
        for path in directory.glob("last*.ckpt"):
            with suppress(Exception):  # a torn file has no readable step
                found.append(Snapshot(TorchCheckpointIO().load_checkpoint(path)["global_step"], path))
        return found

    def logs(self, directory: Path) -> list[list[LogRow]]:
        paths = sorted(directory.glob("lightning_logs/version_*/metrics.csv"))
        logs = (csv.DictReader(path.read_text().splitlines()) for path in paths)
        return [[LogRow(int(row["step"]), float(row["score"])) for row in log] for log in logs]

    def weights(self, snapshot: Snapshot) -> Arrays:
        return read_weights(TorchCheckpointIO().load_checkpoint(snapshot.path)["state_dict"])


def _plugins(plan: Plan) -> list[Any]:
    plugins: list[Any] = [LightningEnvironment(), *([AsyncCheckpointIO()] if plan.background else [])]
    if plan.loss_scale:
        plugins += [MixedPrecision("16-mixed", "cpu", grad_scaler(plan.loss_scale))]
    return plugins


def _averaging(decay: float) -> Any:
    callbacks = lightning.pytorch.callbacks
    if not hasattr(callbacks, "WeightAveraging"):
        raise Unsupported(f"Lightning {lightning.__version__} has no WeightAveraging", lacking_in="framework")
    return callbacks.WeightAveraging(avg_fn=get_ema_avg_fn(decay))
