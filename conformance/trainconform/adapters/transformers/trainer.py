"""Hugging Face's Trainer, with its own checkpoints and `resume_from_checkpoint`."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

from trainconform.adapters.transformers.arguments import training_arguments
from trainconform.backend import Arrays, LogRow, Net, Plan, Probe, Snapshot, TrainerPart, find_snapshots
from trainconform.pytorch import Job, build_model, read_weights


class Model(torch.nn.Module):  # type: ignore[misc]
    """Returns its loss first, as the Trainer asks of a model."""

    def __init__(self, layers: Any) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, inputs: Any, labels: Any) -> Any:
        outputs = self.layers(inputs)
        return Job.criterion(outputs, labels), outputs


class ProbedTrainer(transformers.Trainer):  # type: ignore[misc]
    job: Job

    def compute_loss(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        ids = inputs.pop("ids")
        if model.training:
            self.job.report(self.state.global_step, (ids, inputs["inputs"], inputs["labels"]))
        return super().compute_loss(model, inputs, *arguments, **keywords)


class _Stepped(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._probe.stepped()


class _Loaded(Exception):
    """The Trainer has loaded its checkpoint, and is about to train."""


class _StopOnceLoaded(transformers.TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        raise _Loaded


def collate(samples: list[Any]) -> dict[str, Any]:
    return dict(zip(("ids", "inputs", "labels"), torch.utils.data.default_collate(samples), strict=True))


class Trainer(TrainerPart):
    supports = (
        *("epochs", "endless", "save_every", "keep", "resume", "keep_best", "log"),
        *("shuffle", "workers", "dropout", "halve_every", "accumulate", "precision", "patience"),
    )

    def __init__(self, switches: Sequence[str] = ()) -> None:
        self._switches = switches

    def train(self, plan: Plan, probe: Probe) -> Arrays:
        job = Job(plan, probe)
        trainer = ProbedTrainer(
            Model(job.model),
            training_arguments(plan, self._switches),
            data_collator=collate,
            train_dataset=job.dataset,
            eval_dataset=[plan.dataset()[0]] if plan.keep_best or plan.patience else None,
            compute_metrics=lambda _: {"score": probe.score},
            callbacks=[transformers.EarlyStoppingCallback(plan.patience)] if plan.patience else None,
            optimizers=(job.optimizer, job.scheduler),
        )
        trainer.job = job
        if probe.is_timed and plan.save_every:
            trainer.add_callback(_Stepped(probe))
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume_from_checkpoint=get_last_checkpoint(plan.directory) if plan.resume else None)
        return job.weights()

    def snapshots(self, directory: Path) -> list[Snapshot]:
        return find_snapshots(directory, r"checkpoint-(\d+)")

    def logs(self, directory: Path) -> list[list[LogRow]]:
        """Each checkpoint has the history so far."""
        paths = directory.glob("checkpoint-*/trainer_state.json")
        logs = (transformers.TrainerState.load_from_json(str(path)).log_history for path in paths)
        return [[LogRow(row["step"], row["loss"]) for row in log if "loss" in row] for log in logs]

    def weights(self, snapshot: Snapshot) -> Arrays:
        """The Trainer's one public way to load a checkpoint is to resume from it."""
        model = Model(build_model(Net()))
        with tempfile.TemporaryDirectory() as folder, suppress(_Loaded):
            plan = Plan(directory=folder, steps=snapshot.step + 1)
            adam = torch.optim.Adam(model.parameters())
            transformers.Trainer(
                model,
                training_arguments(plan),
                train_dataset=plan.dataset(),
                callbacks=[_StopOnceLoaded()],
                optimizers=(adam, None),
            ).train(resume_from_checkpoint=str(snapshot.path))
        return read_weights(model)
