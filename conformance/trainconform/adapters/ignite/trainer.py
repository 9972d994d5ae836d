"""Ignite's engine, with its own training step, schedule and `Checkpoint`."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ignite import distributed
from ignite.engine import DeterministicEngine, Engine, Events, supervised_training_step
from ignite.handlers import Checkpoint, DiskSaver, LRScheduler, TerminateOnNan
from ignite.utils import manual_seed

from trainconform.adapters.torch.model import report_step
from trainconform.backend import Arrays, Net, Plan, Probe, Snapshot, TrainerPart, find_snapshots
from trainconform.pytorch import build_model, read_weights

_REGULAR, _BEST = r"checkpoint_(\d+)\.pt", r"best_model_(\d+)_[-.\d]+\.pt"


@dataclass(frozen=True)
class Setup:
    deterministic: bool = False
    include_self: bool = False
    least_workers: int = 0
    terminate_on_nan: bool = False
    save_on_completed: bool = False


class Trainer(TrainerPart):
    supports: Collection[str] = (
        *("epochs", "endless", "hooks", "save_every", "keep", "resume", "keep_best"),
        *("shuffle", "workers", "dropout", "halve_every", "accumulate"),
    )

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        manual_seed(plan.seed + distributed.get_rank())
        layers = build_model(plan.net, "cpu", plan.dropout)
        model = distributed.auto_model(layers) if distributed.get_world_size() > 1 else layers
        optimizer = torch.optim.Adam(model.parameters(), plan.learning_rate)
        update = supervised_training_step(
            model, optimizer, torch.nn.MSELoss(), gradient_accumulation_steps=plan.accumulate
        )

        def step(engine: Any, batch: Any) -> Any:
            ids, *pair = map(torch.as_tensor, batch)
            report_step(probe, (engine.state.iteration - 1) // plan.accumulate, ids, layers, optimizer)
            return update(engine, pair)

        engine = DeterministicEngine(step) if self._setup.deterministic else Engine(step)
        objects = {"model": model, "optimizer": optimizer, "trainer": engine}
        if self._setup.terminate_on_nan:
            engine.add_event_handler(Events.ITERATION_COMPLETED, TerminateOnNan())
        if plan.halve_every:
            halving = torch.optim.lr_scheduler.StepLR(optimizer, plan.halve_every * plan.accumulate, 0.5)
            objects["schedule"] = LRScheduler(halving)
            engine.add_event_handler(Events.ITERATION_STARTED, objects["schedule"])
        for hook in plan.hooks:
            event = Events.EPOCH_COMPLETED if hook.unit == "epoch" else Events.ITERATION_COMPLETED
            engine.add_event_handler(event(every=hook.period), lambda _, each: probe.fired(each), hook)
        if plan.save_every:
            self._add_checkpoints(engine, objects, plan.save_every, plan, probe)
        if plan.resume and (saved := find_snapshots(Path(plan.directory), _REGULAR)):
            self._load(objects, saved[-1].path)
        limit = {"max_epochs": plan.epochs} if plan.epochs else {"max_iters": plan.steps * plan.accumulate}
        engine.run(plan.endless_batches() if plan.endless else self.loader(plan, engine), **limit)
        return read_weights(layers, "cpu")

    def loader(self, plan: Plan, engine: Any) -> Any:
        return torch.utils.data.DataLoader(
            plan.dataset(),
            plan.batch_size,
            plan.shuffle,
            num_workers=max(plan.workers, self._setup.least_workers),
        )

    def _load(self, objects: dict[str, Any], path: Path) -> None:
        # Given a path, load_objects refuses the NumPy state that DeterministicEngine saves.
        saved = torch.load(path, weights_only=False) if self._setup.deterministic else path
        Checkpoint.load_objects(objects, saved)

    def _add_checkpoints(
        self, engine: Any, objects: dict[str, Any], every: int, plan: Plan, probe: Probe
    ) -> None:
        """Also adds them to `objects`, which a restart loads."""
        due = Events.ITERATION_COMPLETED(every=every * plan.accumulate)
        shared = {
            "save_handler": DiskSaver(plan.directory, require_empty=False),
            "global_step_transform": lambda *_: engine.state.iteration // plan.accumulate,
        }
        if plan.keep_best:
            objects["best"] = Checkpoint(
                {"model": objects["model"]},
                filename_prefix="best",
                score_function=lambda _: -probe.score,
                **shared,
            )
            engine.add_event_handler(due, objects["best"])
        regular = Checkpoint(
            dict(objects), n_saved=plan.keep, include_self=self._setup.include_self, **shared
        )
        engine.add_event_handler(due | Events.COMPLETED if self._setup.save_on_completed else due, regular)
        if self._setup.include_self:
            objects["checkpointer"] = regular

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return find_snapshots(directory, _REGULAR) + find_snapshots(directory, _BEST)

    def weights(self, snapshot: Snapshot) -> Arrays:
        model = build_model(Net(), "cpu")
        self._load({"model": model}, snapshot.path)
        return read_weights(model, "cpu")
