"""trainref's Trainer and Snapshot."""

from pathlib import Path
from typing import Any

import trainref
from trainconform.adapters import paddle_api
from trainconform.backend import Arrays, Plan, Probe, Snapshot, TrainerPart
from trainref import training
from trainref.io import DataLoader
from trainref.nn.functional import mse_loss
from trainref.optimizer import Adam


class Updater(training.StandardUpdater):
    def __init__(self, plan: Plan, probe: Probe) -> None:
        model = paddle_api.build_model(trainref, plan.net)
        loader = (
            plan.endless_batches() if plan.endless else DataLoader(plan.dataset(), batch_size=plan.batch_size)
        )
        super().__init__(model, Adam(plan.learning_rate, parameters=model.parameters()), loader)
        self._probe = probe

    def update_core(self, batch: Any) -> None:
        ids, inputs, targets = map(trainref.to_tensor, batch)
        weights = paddle_api.read_model(self.model)
        self._probe.update(self.state.iteration, ids.numpy(), self.optimizer.get_lr(), weights)
        mse_loss(self.model(inputs), targets).backward()
        self.optimizer.step()
        self.optimizer.clear_grad()
        training.report("score", self._probe.score)


class Trainer(TrainerPart):
    supports = (
        *("epochs", "endless", "hooks", "cleanup"),
        *("save_every", "keep", "resume", "keep_best", "save_on_error", "background"),
    )

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        trainref.seed(plan.seed)
        updater = Updater(plan, probe)
        limit = (plan.epochs, "epoch") if plan.epochs else (plan.steps, "iteration")
        trainer = training.Trainer(updater, limit, out=plan.directory)
        paddle_api.add_hooks(trainer, plan.hooks, plan.cleanup, probe)
        if plan.save_every:
            trainer.extend(self.snapshot(plan), trigger=(plan.save_every, "iteration"))
        trainer.run()
        return paddle_api.read_model(updater.model)

    def snapshot(self, plan: Plan) -> training.Snapshot:
        return training.Snapshot(
            max_size=-1 if plan.keep is None else plan.keep,
            snapshot_on_error=plan.save_on_error,
            keep_best="score" if plan.keep_best else None,
            background=plan.background,
        )

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return paddle_api.list_snapshots(directory)

    def weights(self, snapshot: Snapshot) -> Arrays:
        return paddle_api.snapshot_weights(trainref, snapshot)
