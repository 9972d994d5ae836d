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

from trainconform.adapters.torch.model import report_step
from trainconform.backend import Arrays, LogRow, Net, Plan, Probe, Snapshot, TrainerPart, find_snapshots
from trainconform.pytorch import build_model, read_weights


class _WithLoss(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    """The trainer calls its model with a batch, and runs backward from what that returns."""

    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, inputs: Any, targets: Any) -> Any:
        return torch.nn.functional.mse_loss(self.layers(inputs), targets)


@dataclass(frozen=True)
class Setup:
    suffix: str = ""
    distributed_sampler: bool = False
    """Use a DistributedSampler in place of shuffle=True. The trainer calls its set_epoch."""
    fail_on_non_number: bool = False
    background_writer: Any = ppe.writing.ProcessWriter


class Trainer(TrainerPart):
    supports: Collection[str] = (
        *("epochs", "endless", "hooks", "cleanup", "shuffle", "workers", "dropout", "halve_every"),
        *("save_every", "keep", "resume", "keep_best", "save_on_error", "background", "log"),
    )
    saver_rank: int | None = None

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        model, loader = self.model_and_loader(plan)
        optimizer = torch.optim.Adam(model.parameters(), plan.learning_rate)

        class Logic(ppe.handler.Logic):  # type: ignore[misc, unused-ignore]
            def train_step(self, models: Any, optimizers: Any, index: int, batch: Any) -> Any:
                ids, *pair = map(torch.as_tensor, batch)
                report_step(probe, trainer.iteration, ids, model, optimizer)
                ppe.reporting.report({"score": probe.score})
                return super().train_step(models, optimizers, index, pair)

        limit = (plan.epochs, "epoch") if plan.epochs else (plan.steps, "iteration")
        trainer: Any = ppe.engine.create_trainer(
            ppe.to(model, "cpu"), optimizer, 0, stop_trigger=limit, out_dir=plan.directory, logic=Logic()
        )
        if plan.halve_every:
            halving = torch.optim.lr_scheduler.StepLR(optimizer, plan.halve_every, 0.5)
            trainer.extend(extensions.LRScheduler(halving, trigger=(1, "iteration")))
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
        if plan.save_every:
            self._add_snapshots(trainer, plan)
        trainer.run(plan.endless_batches() if plan.endless else loader, train_len=len(loader))
        return read_weights(model, "cpu")

    def model_and_loader(self, plan: Plan) -> tuple[Any, Any]:
        torch.manual_seed(plan.seed)
        dataset = plan.dataset()
        order: dict[str, Any] = {"shuffle": plan.shuffle}
        if self._setup.distributed_sampler:
            order = {"sampler": torch.utils.data.DistributedSampler(dataset, 1, 0, plan.shuffle, plan.seed)}
        loader = torch.utils.data.DataLoader(dataset, plan.batch_size, num_workers=plan.workers, **order)
        return _WithLoss(build_model(plan.net, "cpu", plan.dropout)), loader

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
        model = _WithLoss(build_model(Net(), "cpu"))
        model.load_state_dict(torch.load(snapshot.path)["models"]["main"])
        return read_weights(model, "cpu")
