"""The updater makes one training step at a time, and owns the state that steps change."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainref.amp import GradScaler, auto_cast
from trainref.arguments import check_type, integer
from trainref.device import DTypeLike
from trainref.distributed.parallel import no_sync_for
from trainref.nn import Layer
from trainref.optimizer import Optimizer
from trainref.serialization import load, save
from trainref.serialization.errors import check_version
from trainref.storage import PathArgument
from trainref.tensor.grad_mode import mode
from trainref.training.batch_reader import BatchReader, length_of
from trainref.training.gradients import gradient_state, set_gradient_state
from trainref.training.losses import compute_losses
from trainref.training.mixed_precision import MixedPrecision
from trainref.training.reporter import Observation, RunningMeans, collecting, report

# Covers everything in a snapshot beside Paddle's keys. Raise it when an older reader would resume wrongly.
SNAPSHOT_VERSION = 1


@dataclass
class UpdaterState:
    """How many iterations and epochs are done."""

    iteration: int = 0
    epoch: int = 0


class StandardUpdater:
    """Feeds batches from `dataloader`, which may be any iterable, to `update_core`.

    By default an iteration is one batch, and `update_core` does the whole step. With `accumulate=k` it is k
    batches, or what is left of the epoch: `update_core` only calls `backward()`, and then the updater
    averages the gradients, steps the optimizers and clears the gradients.

    `amp` is "float16", "bfloat16" or an `amp.auto_cast(...)`, under which `update_core` then runs. float16
    gets a default `scaler`. With one, `backward()` scales the loss and unscales the gradients by itself, and
    an optimizer's `step()` does nothing if they have overflowed. That still counts as an iteration.

    The updater never steps a learning-rate schedule. Further models and optimizers are saved if you add
    them to the dicts `models` and `optimizers`.
    """

    scaler: GradScaler | None = None
    """The enabled scaler that the updater runs, if any."""

    def __init__(
        self,
        model: Layer,
        optimizer: Optimizer,
        dataloader: Iterable[Any],
        *,
        accumulate: int | None = None,
        amp: DTypeLike | auto_cast | None = None,
        scaler: GradScaler | None = None,
    ) -> None:
        check_type("model", model, Layer)
        check_type("optimizer", optimizer, Optimizer, "an Optimizer")
        self.model = model
        self.optimizer = optimizer
        self.models = {"main": model}
        self.optimizers = {"main": optimizer}
        self.state = UpdaterState()
        self.is_new_epoch = False  # whether an epoch has ended since the last iteration began
        self._accumulate = None if accumulate is None else integer("accumulate", accumulate)
        self._reader = BatchReader(dataloader)
        self._precision = MixedPrecision(amp, scaler)
        if self._precision.scaler is not None:  # a subclass may have another use for the name
            self.scaler = self._precision.scaler

    @property
    def dataloader(self) -> Any:
        return self._reader.loader

    @property
    def updates_per_epoch(self) -> int | None:
        """None if the dataloader has no length."""
        batches = length_of(self.dataloader)
        return None if batches is None else math.ceil(batches / (self._accumulate or 1))

    def update(self) -> None:
        """Make one iteration, with the models in training mode."""
        for model in self.models.values():
            if not model.training:
                model.train()
        while self._end_exhausted_epoch():
            pass
        if self._accumulate is not None:
            with self._precision.scaling():
                ends_epoch = self._update_accumulating(self._accumulate)
        else:
            batch, ends_epoch = self._reader.take()
            if self._precision.is_off:  # two empty contexts would be a quarter of the loop's cost
                self.update_core(batch)
            else:
                with self._precision.scaling(), self._precision.casts:
                    self.update_core(batch)
        self.state.iteration += 1
        self.state.epoch += ends_epoch
        self.is_new_epoch = ends_epoch

    def update_core(self, batch: Any) -> None:
        """Train on one batch. By default the model takes the batch's parts and returns the loss."""
        losses = compute_losses(self.model, batch)
        for name, loss in losses.items():
            report(name, loss.detach())
        losses["loss"].backward()
        if self._accumulate is None:
            self.optimizer.step()
            self.optimizer.clear_grad()

    def _end_exhausted_epoch(self) -> bool:
        """Read the next batch ahead. If there is none, count the epoch that has ended and say so."""
        if self._reader.has_next():
            return False
        self.state.epoch += 1
        self.is_new_epoch = True
        return True

    def _update_accumulating(self, limit: int) -> bool:
        parameters = [*dict.fromkeys(each for model in self.models.values() for each in model.parameters())]
        writes_before = [parameter.last_write[0] for parameter in parameters]
        mode.has_scaled_loss = False
        with no_sync_for(parameters) as reducers:
            batches, ends_epoch = self._run_batches(limit)
        if mode.has_scaled_loss:
            raise RuntimeError(
                f"update_core scaled the loss, but with accumulate={limit} the updater steps, and would not "
                "unscale it. Pass the scaler: StandardUpdater(..., scaler=scaler)"
            )

        gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
        if batches > 1:
            if not gradients and writes_before != [parameter.last_write[0] for parameter in parameters]:
                raise RuntimeError(
                    f"update_core stepped the optimizer itself, so accumulate={limit} has no effect. "
                    "With accumulate, let it end at backward()."
                )
            for parameter, gradient in gradients.items():
                parameter.grad = gradient / batches
        with nullcontext() if mode.scaler is None else np.errstate(all="ignore"):
            for reducer in reducers:
                reducer.average()
        for optimizer in self.optimizers.values():
            optimizer.step()
        for optimizer in self.optimizers.values():
            optimizer.clear_grad()
        return ends_epoch

    def _run_batches(self, limit: int) -> tuple[int, bool]:
        """Run up to `limit` batches and report their means. Return how many, and whether the epoch ended."""
        means = RunningMeans()
        latest: Observation = {}
        batches, ends_epoch = 0, False
        while batches < limit and not ends_epoch:
            if not self._reader.has_next():
                ends_epoch = True
                break
            batch, ends_epoch = self._reader.take()
            with collecting() as observation, self._precision.casts:
                self.update_core(batch)
            means.add(observation)
            latest |= observation
            batches += 1
        for name, value in (latest | means.lazy_result()).items():
            report(name, value)
        return batches, ends_epoch

    def state_dict(self) -> dict[str, Any]:
        """Return the counters, weights, optimizer state, pending gradients, loader position and loss scale.

        Tensors are not copied.
        """
        return {
            "epoch": self.state.epoch,
            "iteration": self.state.iteration,
            **{f"{name}_params": model.state_dict() for name, model in self.models.items()},
            **{f"{name}_optimizer": optimizer.state_dict() for name, optimizer in self.optimizers.items()},
            "snapshot_version": SNAPSHOT_VERSION,
            "is_new_epoch": self.is_new_epoch,
            "gradients": {name: gradient_state(model) for name, model in self.models.items()},
            "loader": self._reader.state_dict(),
            **self._precision.state_dict(),
        }

    def check_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise if `state` does not fit this updater. Nothing changes."""
        check_version(state.get("snapshot_version", SNAPSHOT_VERSION), SNAPSHOT_VERSION)
        keys = [f"{name}_params" for name in self.models] + [f"{name}_optimizer" for name in self.optimizers]
        if missing := [key for key in ["epoch", "iteration", *keys] if key not in state]:
            raise ValueError(f"the state lacks {missing}; it has {list(state)}")
        for name, model in self.models.items():
            # A layer loads what it can of a partial state. A resume has to be all or nothing.
            saved = state[f"{name}_params"]
            model.check_state_dict(saved, strict=True)
            if unexpected := sorted(saved.keys() - model.state_dict().keys()):
                raise ValueError(f"the state does not fit model {name!r}, which has no {unexpected}")
        for name, optimizer in self.optimizers.items():
            optimizer.check_state_dict(state[f"{name}_optimizer"])
        self._precision.check_state_dict(state)
        if "loader" in state:
            self._reader.check_state_dict(state["loader"])

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a state of trainref or Paddle. One that does not fit raises, and changes nothing."""
        self.check_state_dict(state)
        # The loader comes first: fast-forwarding it is the one step that can still fail.
        if "loader" in state:
            self._reader.set_state_dict(state["loader"], state["epoch"])
        else:
            self._guess_loader_position(state["iteration"])
        for name, model in self.models.items():
            model.set_state_dict(state[f"{name}_params"])
            set_gradient_state(model, state.get("gradients", {}).get(name, {}))
        for name, optimizer in self.optimizers.items():
            optimizer.set_state_dict(state[f"{name}_optimizer"])
        self._precision.set_state_dict(state)
        self.state.epoch = state["epoch"]
        self.state.iteration = state["iteration"]
        self.is_new_epoch = state.get("is_new_epoch", False)

    def save(self, path: PathArgument) -> None:
        save(self.state_dict(), path)

    def load(self, path: PathArgument) -> None:
        """Load a snapshot, or a file from `save`. Extensions and random streams are left as they are."""
        self.set_state_dict(load(path))

    def _guess_loader_position(self, iteration: int) -> None:
        warnings.warn(
            "the snapshot holds no loader or random state, as Paddle's trainer saves neither. Weights, "
            "optimizer and counters are resumed; the data order and random draws may differ from an "
            "uninterrupted run.",
            stacklevel=3,
        )
        if self.updates_per_epoch:
            updates = iteration % self.updates_per_epoch
        else:
            updates = iteration if isinstance(self.dataloader, Iterator) else 0
        self._reader.fast_forward(updates * (self._accumulate or 1))
