"""PaddleSpeech's own Trainer, StandardUpdater and Snapshot."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import paddle

from trainconform.adapters import paddle_api, paddle_parallel
from trainconform.adapters.paddle.capturing import to_static
from trainconform.adapters.paddle.speech import Classes
from trainconform.backend import Arrays, Plan, Probe, Snapshot, TrainerPart


class Trainer(TrainerPart):
    supports: Collection[str] = (
        *("epochs", "endless", "hooks", "cleanup", "save_every", "keep", "resume", "save_on_error"),
        *("shuffle", "workers", "dropout", "halve_every", "graph"),
    )

    def __init__(self, classes: Classes) -> None:
        self._classes = classes

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        job = self._job(plan, probe)
        trainer = self._classes.trainer(self._updater(job, plan), job.limit, out=plan.directory)
        paddle_api.add_hooks(trainer, plan.hooks, plan.cleanup, probe)
        if plan.save_every:
            snapshot = self._classes.snapshot(-1 if plan.keep is None else plan.keep, plan.save_on_error)
            trainer.extend(snapshot, trigger=(plan.save_every, "iteration"))
        trainer.run()
        return paddle_api.read_model(job.model)

    def _job(self, plan: Plan, probe: Probe) -> paddle_api.Job:
        return paddle_api.Job(paddle, plan, probe, to_static)

    def _updater(self, job: paddle_api.Job, plan: Plan) -> Any:
        def update_core(batch: Any) -> None:
            job.backward(updater.state.iteration, batch)
            job.optimizer.step()
            job.optimizer.clear_grad()
            if job.schedule:
                job.schedule.step()

        updater = self._classes.updater(job.wrapped, job.optimizer, job.loader)
        updater.update_core = update_core
        updater.logger = logging.Logger("progress", logging.WARNING)
        updater.filehandler, updater.msg, updater.batch_size = logging.NullHandler(), "", plan.batch_size
        return updater

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return paddle_api.list_snapshots(directory)

    def weights(self, snapshot: Snapshot) -> Arrays:
        return paddle_api.snapshot_weights(paddle, snapshot)


class RankTrainer(Trainer):
    """As in PaddleSpeech's recipes. Its updater calls `set_epoch`, and its Snapshot saves on rank 0."""

    supports = paddle_parallel.TRAINER_SUPPORTS

    def _job(self, plan: Plan, probe: Probe) -> paddle_api.Job:
        return paddle_parallel.spread_over_ranks(paddle, super()._job(plan, probe), plan)
