"""MMEngine's `Runner`, with its own loops, samplers, schedule and hooks."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmengine import hooks
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.runner import CheckpointLoader, Runner

from trainconform.backend import (
    Arrays,
    LogRow,
    Plan,
    Probe,
    Snapshot,
    TrainerPart,
    Unsupported,
    find_snapshots,
)
from trainconform.pytorch import Job, read_weights


class Model(BaseModel):  # type: ignore[misc, unused-ignore]
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.layers = job, job.model

    def forward(self, ids: Any, inputs: Any, targets: Any, mode: str) -> Any:
        if mode == "predict":
            return [{"score": self.job.probe.score}]
        return {"loss": self.job.criterion(self.layers(inputs), targets)}


class Score(BaseMetric):  # type: ignore[misc, unused-ignore]
    def process(self, data_batch: Any, data_samples: Any) -> None:
        self.results += data_samples

    def compute_metrics(self, results: Any) -> Any:
        return results[0]


class Probing(hooks.Hook):  # type: ignore[misc, unused-ignore]
    def __init__(self, job: Job, average: Any) -> None:
        self._job, self._average = job, average

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        done = runner.iter // self._job.plan.accumulate
        self._job.report(done, data_batch, average=self._average and self._average.ema_model)

    def after_train_iter(self, runner: Any, **_: Any) -> None:
        for hook in self._job.plan.hooks:
            if hook.unit == "iteration" and self.every_n_train_iters(runner, hook.period):
                self._job.probe.fired(hook)

    def after_train_epoch(self, runner: Any) -> None:
        for hook in self._job.plan.hooks:
            if hook.unit == "epoch" and self.every_n_epochs(runner, hook.period):
                self._job.probe.fired(hook)


class Trainer(TrainerPart):
    supports: Collection[str] = (
        *("epochs", "hooks", "save_every", "keep", "resume", "keep_best", "log", "shuffle", "workers"),
        *("dropout", "halve_every", "accumulate", "precision", "average", "patience"),
    )

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        if not plan.epochs and any(hook.unit == "epoch" for hook in plan.hooks):
            raise Unsupported("MMEngine's iteration-based loop has no epochs", lacking_in="framework")
        job = Job(plan, probe)
        Runner(**self.settings(job)).train()
        return job.weights()

    def settings(self, job: Job) -> dict[str, Any]:
        plan = job.plan
        sampler = {"type": "DefaultSampler" if plan.epochs else "InfiniteSampler", "shuffle": plan.shuffle}
        wrapper = {"type": "AmpOptimWrapper", "dtype": plan.precision} if plan.precision else {}
        average = hooks.EMAHook(momentum=1 - plan.average, interval=plan.accumulate) if plan.average else None
        stopping = plan.patience and hooks.EarlyStoppingHook("score", "less", patience=plan.patience)
        settings = {
            "model": Model(job),
            "work_dir": plan.directory,
            "resume": plan.resume,
            "randomness": {"seed": plan.seed},
            "train_dataloader": _loader(job.dataset, sampler, plan.batch_size, plan.workers),
            "train_cfg": _loop(plan),
            "optim_wrapper": {"optimizer": job.optimizer, "accumulative_counts": plan.accumulate, **wrapper},
            "default_hooks": {
                "checkpoint": _checkpoints(plan, plan.save_every) if plan.save_every else None,
                **({"logger": hooks.LoggerHook(interval=1)} if plan.log else {}),
            },
            "custom_hooks": [hook for hook in (Probing(job, average), average, stopping) if hook],
            "log_processor": {"by_epoch": bool(plan.epochs)},
        }
        if plan.halve_every:
            period = plan.halve_every * plan.accumulate
            settings["param_scheduler"] = {
                "type": "StepLR",
                "by_epoch": False,
                "step_size": period,
                "gamma": 0.5,
            }
        if plan.keep_best or plan.patience:
            one_row = _loader([job.dataset[0]], {"type": "DefaultSampler", "shuffle": False}, 1, 0)
            settings |= {"val_dataloader": one_row, "val_cfg": {}, "val_evaluator": [Score()]}
        return settings

    def snapshots(self, directory: Path) -> list[Snapshot]:
        found = find_snapshots(directory, r"(?:best_score_)?iter_(\d+)\.pth")
        for by_epoch in find_snapshots(directory, r"(?:best_score_)?epoch_(\d+)\.pth"):
            with suppress(Exception):  # a torn file has no readable step
                found.append(Snapshot(_load(by_epoch.path)["meta"]["iter"], by_epoch.path))
        return found

    def weights(self, snapshot: Snapshot) -> Arrays:
        saved = _load(snapshot.path)
        # With EMAHook the two are swapped, so that a test run loads the average.
        return read_weights(saved.get("ema_state_dict") or saved["state_dict"])

    def logs(self, directory: Path) -> list[list[LogRow]]:
        paths = sorted(directory.glob("*/vis_data/scalars.json"))
        logs = (map(json.loads, path.read_text().splitlines()) for path in paths)
        return [[LogRow(row["step"], row["loss"]) for row in log if "loss" in row] for log in logs]


def _loader(dataset: Any, sampler: dict[str, Any], batch_size: int, workers: int) -> dict[str, Any]:
    batching = {"batch_size": batch_size, "collate_fn": {"type": "default_collate"}}
    return {"dataset": dataset, "sampler": sampler, "num_workers": workers, **batching}


def _loop(plan: Plan) -> dict[str, Any]:
    """The epoch-based loop validates after each epoch, and the other as often as it is told."""
    if plan.epochs:
        return {"by_epoch": True, "max_epochs": plan.epochs}
    interval = plan.batches_per_epoch if plan.patience else (plan.save_every or 1) * plan.accumulate
    return {"by_epoch": False, "max_iters": plan.steps * plan.accumulate, "val_interval": interval}


def _checkpoints(plan: Plan, every: int) -> Any:
    batches = every * plan.accumulate
    by_epoch = bool(plan.epochs) and batches % plan.batches_per_epoch == 0
    return hooks.CheckpointHook(
        interval=batches // plan.batches_per_epoch if by_epoch else batches,
        by_epoch=by_epoch,
        max_keep_ckpts=-1 if plan.keep is None else plan.keep,
        **({"save_best": "score", "rule": "less"} if plan.keep_best else {}),
    )


def _load(path: Path) -> Any:
    return CheckpointLoader.load_checkpoint(str(path), "cpu")
