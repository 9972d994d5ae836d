"""Ignite's engine, with its own training steps and handlers."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ignite import distributed, handlers
from ignite.engine import (
    DeterministicEngine,
    Engine,
    Events,
    supervised_training_step,
    supervised_training_step_amp,
)
from ignite.handlers import Checkpoint
from ignite.utils import manual_seed

from trainconform.backend import Arrays, Net, Plan, Probe, Snapshot, TrainerPart, find_snapshots
from trainconform.pytorch import Job, build_model, read_weights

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
        *("epochs", "endless", "hooks", "save_every", "keep", "resume", "keep_best", "shuffle", "workers"),
        *("dropout", "halve_every", "accumulate", "precision", "loss_scale", "average", "patience"),
    )

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        manual_seed(plan.seed + distributed.get_rank())
        job = Job(plan, probe)
        model = distributed.auto_model(job.model) if distributed.get_world_size() > 1 else job.model
        objects = {"model": model, "optimizer": job.optimizer}
        update = _training_step(job, objects)

        def step(engine: Any, batch: Any) -> Any:
            done = (engine.state.iteration - 1) // plan.accumulate
            scale = objects["scaler"].get_scale() if plan.loss_scale else None
            return update(engine, job.report(done, batch, loss_scale=scale, average=objects.get("average")))

        engine = objects["trainer"] = (DeterministicEngine if self._setup.deterministic else Engine)(step)
        self._add_handlers(engine, objects, job)
        if plan.save_every:
            self._add_checkpoints(engine, objects, plan.save_every, job)
        if plan.resume and (saved := find_snapshots(Path(plan.directory), _REGULAR)):
            self._load(objects, saved[-1].path)
        limit = {"max_epochs": plan.epochs} if plan.epochs else {"max_iters": plan.steps * plan.accumulate}
        engine.run(self.loader(job, engine), **limit)
        return job.weights()

    def loader(self, job: Job, engine: Any) -> Any:
        return job.loader(num_workers=max(job.plan.workers, self._setup.least_workers))

    def _add_handlers(self, engine: Any, objects: dict[str, Any], job: Job) -> None:
        """Those with a state are added to `objects`, which is what a checkpoint holds."""
        plan, after_batches = job.plan, Events.ITERATION_COMPLETED
        if self._setup.terminate_on_nan:
            engine.add_event_handler(after_batches, handlers.TerminateOnNan())
        if plan.halve_every:
            halving = torch.optim.lr_scheduler.StepLR(job.optimizer, plan.halve_every * plan.accumulate, 0.5)
            objects["schedule"] = handlers.LRScheduler(halving)
            engine.add_event_handler(Events.ITERATION_STARTED, objects["schedule"])
        if plan.average:
            averaging = handlers.EMAHandler(job.model, momentum=1 - plan.average)
            averaging.attach(engine, event=after_batches(every=plan.accumulate))
            objects["average"] = averaging.ema_model
        if plan.patience:
            objects["stopping"] = handlers.EarlyStopping(plan.patience, lambda _: -job.probe.score, engine)
            engine.add_event_handler(after_batches(every=plan.batches_per_epoch), objects["stopping"])
        for hook in plan.hooks:
            event = Events.EPOCH_COMPLETED if hook.unit == "epoch" else after_batches
            engine.add_event_handler(event(every=hook.period), lambda _, each: job.probe.fired(each), hook)

    def _add_checkpoints(self, engine: Any, objects: dict[str, Any], every: int, job: Job) -> None:
        plan = job.plan
        due = Events.ITERATION_COMPLETED(every=every * plan.accumulate)
        shared = {
            "save_handler": handlers.DiskSaver(plan.directory, require_empty=False),
            "global_step_transform": lambda *_: engine.state.iteration // plan.accumulate,
        }
        if plan.keep_best:
            best = {"filename_prefix": "best", "score_function": lambda _: -job.probe.score}
            objects["best"] = Checkpoint({"model": objects["model"]}, **best, **shared)
            engine.add_event_handler(due, objects["best"])
        regular = Checkpoint(
            dict(objects), n_saved=plan.keep, include_self=self._setup.include_self, **shared
        )
        engine.add_event_handler(due | Events.COMPLETED if self._setup.save_on_completed else due, regular)
        if self._setup.include_self:
            objects["checkpointer"] = regular

    def _load(self, objects: dict[str, Any], path: Path) -> None:
        # Given a path, load_objects refuses the NumPy state that DeterministicEngine saves.
        saved = torch.load(path, weights_only=False) if self._setup.deterministic else path
        Checkpoint.load_objects(objects, saved)

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return find_snapshots(directory, _REGULAR) + find_snapshots(directory, _BEST)

    def weights(self, snapshot: Snapshot) -> Arrays:
        model = build_model(Net())
        self._load({"model": model}, snapshot.path)
        return read_weights(model)


def _training_step(job: Job, objects: dict[str, Any]) -> Any:
    """What `create_supervised_trainer` runs, without and with amp_mode="amp". A scaler joins `objects`."""
    plan = job.plan
    settings: dict[str, Any] = {"gradient_accumulation_steps": plan.accumulate}
    if scale := plan.loss_scale:
        objects["scaler"] = torch.amp.GradScaler("cpu", scale.initial, growth_interval=scale.growth_interval)
        # Ignite's own autocast is CUDA's, which does nothing here.
        in_float16 = torch.autocast("cpu", torch.float16)(lambda model, inputs: model(inputs))
        settings |= {"scaler": objects["scaler"], "model_fn": in_float16}
    elif plan.precision:
        torch.set_autocast_dtype("cuda", getattr(torch, plan.precision))  # amp_mode takes torch's default
    make = supervised_training_step_amp if plan.precision else supervised_training_step
    return make(objects["model"], job.optimizer, job.criterion, **settings)
