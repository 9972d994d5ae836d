"""`Model.fit` with BackupAndRestore, which keeps one snapshot and resumes from it by itself."""

import csv
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import keras

from trainconform.adapters.keras import probing
from trainconform.adapters.keras.model import Batches, build_model, read_model
from trainconform.backend import Arrays, LogRow, Net, Plan, Probe, Snapshot, TrainerPart


class _LimitReached(Exception):
    """`stop_training` is read only after a batch, so it could not stop a job that restarts at its limit."""


class _StepLimit(keras.callbacks.Callback):  # type: ignore[misc]
    def __init__(self, steps: int) -> None:
        super().__init__()
        self._steps = steps

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if int(self.model.optimizer.iterations) >= self._steps:
            raise _LimitReached


def _optimizer(plan: Plan) -> Any:
    rate = plan.learning_rate
    if plan.halve_every:
        rate = keras.optimizers.schedules.ExponentialDecay(rate, plan.halve_every, 0.5, staircase=True)
    averaging = {"use_ema": True, "ema_momentum": plan.average} if plan.average else {}
    adam = keras.optimizers.Adam(rate, **averaging)
    if not plan.loss_scale:
        return adam
    return keras.optimizers.LossScaleOptimizer(adam, plan.loss_scale.initial, plan.loss_scale.growth_interval)


@dataclass(frozen=True)
class Setup:
    double_checkpoint: bool = False
    append_to_log: bool = False
    terminate_on_nan: bool = False


class Trainer(TrainerPart):
    supports = (
        *("epochs", "endless", "save_every", "resume", "keep_best", "log"),
        *("shuffle", "dropout", "halve_every", "precision", "loss_scale", "average", "patience"),
    )
    one_slot = True

    def __init__(self, setup: Setup) -> None:
        self._setup = setup

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        keras.utils.set_random_seed(plan.seed)
        if plan.precision:
            keras.mixed_precision.set_global_policy(f"mixed_{plan.precision}")
        model = build_model(plan.net, plan.dropout)
        model.compile(_optimizer(plan), "mse")
        probing.attach(probe, model, plan)
        callbacks = self.callbacks(plan, probe)
        if plan.endless:
            stream = ((inputs, targets, ids) for ids, inputs, targets in plan.endless_batches())
            model.fit(stream, steps_per_epoch=plan.steps, shuffle=False, callbacks=callbacks, verbose=0)
            return read_model(model)
        callbacks += [] if plan.epochs or probe.is_timed else [_StepLimit(plan.steps)]
        with suppress(_LimitReached):
            epochs = plan.epochs or plan.steps + 1
            model.fit(Batches(plan), epochs=epochs, shuffle=plan.shuffle, callbacks=callbacks, verbose=0)
        return read_model(model)

    def callbacks(self, plan: Plan, probe: Probe) -> list[Any]:
        callbacks = [keras.callbacks.TerminateOnNaN(raise_error=True)] if self._setup.terminate_on_nan else []

        def add_score(_: int, logs: dict[str, float]) -> None:
            logs["score"] = probe.score

        if plan.patience:
            stopping = keras.callbacks.EarlyStopping("score", patience=plan.patience, mode="min")
            callbacks += [keras.callbacks.LambdaCallback(on_epoch_end=add_score), stopping]
        if plan.save_every:
            # After a save by batches, a restart repeats the epoch, and early stopping's checks shift.
            by_epochs = plan.patience and plan.save_every == plan.batches_per_epoch
            backup = keras.callbacks.BackupAndRestore(
                str(Path(plan.directory, "backup")),
                "epoch" if by_epochs else plan.save_every,
                double_checkpoint=self._setup.double_checkpoint,
                delete_checkpoint=False,
            )
            callbacks += [backup]
        if plan.log:
            Path(plan.directory).mkdir(exist_ok=True)
            callbacks += [
                keras.callbacks.CSVLogger(f"{plan.directory}/log.csv", append=self._setup.append_to_log)
            ]
        if plan.keep_best:
            best = keras.callbacks.ModelCheckpoint(
                f"{plan.directory}/best.weights.h5",
                monitor="score",
                mode="min",
                save_best_only=True,
                save_weights_only=True,
                save_freq=plan.save_every,
            )
            callbacks += [keras.callbacks.LambdaCallback(on_train_batch_end=add_score), best]
        return callbacks

    def snapshots(self, directory: Path) -> list[Snapshot]:
        found = []
        for name in ("backup/latest.weights.h5", "backup/latest.weights.h5.bkp", "best.weights.h5"):
            # The step is Adam's first variable. A torn file has none.
            with suppress(OSError, KeyError, RuntimeError), h5py.File(directory / name) as file:
                adam = file.get("optimizer/inner_optimizer", file["optimizer"])
                found.append(Snapshot(int(adam["vars/0"][()]), directory / name))
        return found

    def logs(self, directory: Path) -> list[list[LogRow]]:
        logs = (csv.DictReader(path.read_text().splitlines()) for path in directory.glob("log.csv"))
        return [[LogRow(int(row["epoch"]), float(row["loss"])) for row in log] for log in logs]

    def weights(self, snapshot: Snapshot) -> Arrays:
        model = build_model(Net())
        with tempfile.TemporaryDirectory() as folder:
            # Keras tells the format by the suffix, which the second copy of double_checkpoint lacks.
            model.load_weights(shutil.copy(snapshot.path, f"{folder}/copy.weights.h5"))
        return read_model(model)
