"""Early stopping on transformers 4.44 and 4.45, where it works only with load_best_model_at_end."""

from dataclasses import replace
from typing import Any

import transformers
from old_transformers import TransformersBackend

from trainconform.adapters.transformers.arguments import training_arguments
from trainconform.adapters.transformers.trainer import Model, ProbedTrainer, Trainer, collate
from trainconform.backend import Arrays, Plan, Probe
from trainconform.pytorch import Job


class SaveEvery(transformers.TrainerCallback):
    """load_best_model_at_end refuses a save_steps below eval_steps, so a callback asks for the saves."""

    def __init__(self, period: int | None) -> None:
        self._period = period

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._period and state.global_step % self._period == 0:
            control.should_save = True


class StoppingTrainer(Trainer):
    supports = ("epochs", "save_every", "keep", "resume", "patience")

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        if not plan.patience:
            return super().train(plan, probe)
        job, best_of_epochs = (
            Job(plan, probe),
            replace(plan, keep_best=True, save_every=plan.batches_per_epoch),
        )
        trainer = ProbedTrainer(
            Model(job.model),
            training_arguments(best_of_epochs, ["restore_callback_states_from_checkpoint"]),
            data_collator=collate,
            train_dataset=job.dataset,
            eval_dataset=[job.dataset[0]],
            compute_metrics=lambda _: {"score": probe.score},
            callbacks=[transformers.EarlyStoppingCallback(plan.patience), SaveEvery(plan.save_every)],
            optimizers=(job.optimizer, None),
        )
        trainer.job = job
        trainer.train(resume_from_checkpoint=plan.resume)
        return job.weights()


class RestoresPatience(TransformersBackend):
    options = (
        *TransformersBackend.options,
        "EarlyStoppingCallback has load_best_model_at_end and restore_callback_states_from_checkpoint.",
    )
    documented_options = ()

    def trainer(self) -> Trainer:
        return StoppingTrainer()
