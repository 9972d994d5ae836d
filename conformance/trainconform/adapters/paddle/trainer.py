"""PaddleSpeech's own Trainer, StandardUpdater and Snapshot."""

import logging
from collections.abc import Collection
from contextlib import nullcontext
from typing import Any

import paddle

from trainconform.adapters.common import RANK_TRAINER_SUPPORTS
from trainconform.adapters.paddle.capturing import to_static
from trainconform.adapters.paddle.speech import Classes
from trainconform.adapters.paddle_like.model import read_model
from trainconform.adapters.paddle_like.parallel import spread_over_ranks
from trainconform.adapters.paddle_like.trainer import BaseTrainer, TrainingJob, add_hooks
from trainconform.backend import Arrays, Plan, Probe


class Trainer(BaseTrainer):
    """Paddle disables its GradScaler on a CPU. Its weight average is for static programs, and its early
    stopping for `Model.fit`, so this trainer has neither.
    """

    api = paddle
    supports: Collection[str] = (
        *("epochs", "endless", "hooks", "cleanup", "save_every", "keep", "resume", "save_on_error"),
        *("shuffle", "workers", "dropout", "halve_every", "graph", "precision"),
    )

    def __init__(self, classes: Classes) -> None:
        self._classes = classes

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        job = self._job(plan, probe)
        trainer = self._classes.trainer(self._updater(job, plan), job.limit, out=plan.directory)
        add_hooks(trainer, plan.hooks, plan.cleanup, probe)
        if plan.save_every:
            snapshot = self._classes.snapshot(-1 if plan.keep is None else plan.keep, plan.save_on_error)
            trainer.extend(snapshot, trigger=(plan.save_every, "iteration"))
        trainer.run()
        return read_model(job.model)

    def _job(self, plan: Plan, probe: Probe) -> TrainingJob:
        return TrainingJob(paddle, plan, probe, to_static)

    def _updater(self, job: TrainingJob, plan: Plan) -> Any:
        def update_core(batch: Any) -> None:
            with paddle.amp.auto_cast(dtype=plan.precision) if plan.precision else nullcontext():
                loss = job.loss(updater.state.iteration, batch)
            loss.backward()
            job.optimizer.step()
            job.optimizer.clear_grad()
            if job.schedule:
                job.schedule.step()

        updater = self._classes.updater(job.wrapped, job.optimizer, job.loader)
        updater.update_core = update_core
        updater.logger = logging.Logger("progress", logging.WARNING)
        updater.filehandler, updater.msg, updater.batch_size = logging.NullHandler(), "", plan.batch_size
        return updater


class RankTrainer(Trainer):
    """As in PaddleSpeech's recipes. Its updater calls `set_epoch`, and its Snapshot saves on rank 0."""

    supports = RANK_TRAINER_SUPPORTS

    def _job(self, plan: Plan, probe: Probe) -> TrainingJob:
        return spread_over_ranks(paddle, super()._job(plan, probe), plan)
