"""A plan's model, optimizer, data and loss, as a user's script would hand them to a trainer."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset

from trainconform.backend import Arrays, Plan, Probe
from trainconform.pytorch.model import build_model, read_weights
from trainconform.pytorch.tensors import to_array


class _Endless(IterableDataset):  # type: ignore[misc, unused-ignore]
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __iter__(self) -> Iterator[Any]:
        for batch in self._plan.endless_batches():
            yield from zip(*batch, strict=True)


class Job:
    """One start of a plan on the CPU. Seeding, stepping, saving and resuming are left to the framework."""

    def __init__(self, plan: Plan, probe: Probe) -> None:
        self.plan, self.probe = plan, probe
        self.model = build_model(plan.net, dropout=plan.dropout)
        self.optimizer = torch.optim.Adam(self.model.parameters(), plan.learning_rate)
        """The probe is told this one's learning rate. If the framework builds its own, assign that here."""
        self.dataset: Any = _Endless(plan) if plan.endless else plan.dataset()
        """Rows of `(id, inputs, targets)`. With `Plan.endless` it is an `IterableDataset` with no length."""

    def __deepcopy__(self, memo: object) -> Self:
        """A framework that averages weights copies the module that holds the job. The probe is not copied."""
        return self

    @cached_property
    def scheduler(self) -> Any:
        """A `StepLR` for `Plan.halve_every`, or None. The framework must step it after each update."""
        period = self.plan.halve_every
        return torch.optim.lr_scheduler.StepLR(self.optimizer, period, 0.5) if period else None

    def loader(self, kind: Any = DataLoader, **settings: Any) -> Any:
        """A loader with the plan's batch size, shuffling and workers. `settings` add or replace some."""
        planned: dict[str, Any] = {"batch_size": self.plan.batch_size, "num_workers": self.plan.workers}
        if "sampler" not in settings:
            planned["shuffle"] = self.plan.shuffle
        return kind(self.dataset, **planned | settings)

    def loss(
        self,
        done: int,
        batch: Any,
        model: Any = None,
        *,
        loss_scale: float | None = None,
        average: Any = None,
    ) -> Any:
        """The body of a training step: `report`, the forward pass, and the loss.

        `model` is the wrapper to call in place of `self.model`, such as DistributedDataParallel.
        """
        inputs, targets = self.report(done, batch, loss_scale=loss_scale, average=average)
        return self.criterion((self.model if model is None else model)(inputs), targets)

    def report(
        self, done: int, batch: Any, *, loss_scale: float | None = None, average: Any = None
    ) -> tuple[Any, Any]:
        """Tell the probe that a step begins, and return the batch's inputs and targets.

        Call this in place of `loss` if the framework runs the forward pass itself. `done` is the framework's
        own count of finished updates. `average` is the averaged copy of the model, or its state dict.
        """
        ids, inputs, targets = map(torch.as_tensor, batch)
        self.probe.update(
            done,
            ids,
            self.optimizer.param_groups[0]["lr"],
            {} if self.probe.is_timed else self.weights(),
            self.model.dropout(torch.ones(32)) if self.plan.dropout else None,
            loss_scale=loss_scale,
            average=None if average is None else read_weights(average),
        )
        if self.plan.precision:
            self._report_next_output()
        return inputs, targets

    def _report_next_output(self) -> None:
        """The hook removes itself, so that it is in no evaluation and in no copy of the model."""

        def report(_layer: Any, _inputs: Any, output: Any) -> None:
            hook.remove()
            self.probe.computed(to_array(output))

        hook = self.model[-1].register_forward_hook(report)

    @staticmethod
    def criterion(outputs: Any, targets: Any) -> Any:
        """The mean squared error, in float32 under mixed precision too."""
        return torch.nn.functional.mse_loss(outputs.float(), targets)

    def weights(self) -> Arrays:
        return read_weights(self.model)
