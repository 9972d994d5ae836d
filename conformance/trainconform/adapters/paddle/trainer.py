"""PaddleSpeech's own Trainer, StandardUpdater and Snapshot."""

import logging
from pathlib import Path
from typing import Any

import paddle

from trainconform.adapters import paddle_api
from trainconform.adapters.paddle.speech import Classes
from trainconform.backend import Arrays, Plan, Probe, Snapshot, TrainerPart


class Trainer(TrainerPart):
    supports = ("epochs", "endless", "hooks", "cleanup", "save_every", "keep", "resume", "save_on_error")

    def __init__(self, classes: Classes) -> None:
        self._classes = classes

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        paddle.seed(plan.seed)
        updater = self._updater(plan, probe)
        limit = (plan.epochs, "epoch") if plan.epochs else (plan.steps, "iteration")
        trainer = self._classes.trainer(updater, limit, out=plan.directory)
        paddle_api.add_hooks(trainer, plan.hooks, plan.cleanup, probe)
        if plan.save_every:
            snapshot = self._classes.snapshot(-1 if plan.keep is None else plan.keep, plan.save_on_error)
            trainer.extend(snapshot, trigger=(plan.save_every, "iteration"))
        trainer.run()
        return paddle_api.read_model(updater.model)

    def _updater(self, plan: Plan, probe: Probe) -> Any:
        model = paddle_api.build_model(paddle, plan.net)
        optimizer = paddle.optimizer.Adam(plan.learning_rate, parameters=model.parameters())

        def update_core(batch: Any) -> None:
            ids, inputs, targets = map(paddle.to_tensor, batch) if plan.endless else batch
            probe.update(
                updater.state.iteration, ids.numpy(), optimizer.get_lr(), paddle_api.read_model(model)
            )
            paddle.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            optimizer.clear_grad()

        if plan.endless:
            loader = plan.endless_batches()
        else:
            loader = paddle.io.DataLoader(plan.dataset(), batch_size=plan.batch_size)
        updater = self._classes.updater(model, optimizer, loader)
        updater.update_core = update_core
        updater.logger = logging.Logger("progress", logging.WARNING)
        updater.filehandler, updater.msg, updater.batch_size = logging.NullHandler(), "", plan.batch_size
        return updater

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return paddle_api.list_snapshots(directory)

    def weights(self, snapshot: Snapshot) -> Arrays:
        return paddle_api.snapshot_weights(paddle, snapshot)
