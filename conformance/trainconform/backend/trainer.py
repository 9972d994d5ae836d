"""The trainer part. Its unit is a whole run, because many frameworks own their loop."""

import random
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from trainconform.backend.net import Array, Net
from trainconform.backend.part import Part, absent, feature

Sample = tuple[Array, Array, Array]

_FAR_PAST_ANY_LIMIT = 20_000
_OUTLIER = 1e9


class Runaway(BaseException):
    """Stops a run that has gone far past its limit, before it fills the memory or the disk."""


@dataclass(frozen=True)
class Hook:
    """Something for the framework to call after every `period` iterations or epochs."""

    label: str
    period: int = 1
    unit: Literal["iteration", "epoch"] = "iteration"
    """If the loop has no epochs, raise `Unsupported` for such a hook. The others are still graded."""
    priority: int = 100
    """Only clauses of level `paddle` vary this and `name`."""
    name: str = "hook"


@dataclass(frozen=True)
class LossScale:
    """The settings of dynamic loss scaling. Keep the framework's defaults for the others."""

    initial: float = 1024.0
    growth_interval: int = 3
    """The scale grows after so many updates in a row without an overflow."""


class Samples:
    """A map-style dataset of `(id, inputs, targets)`. Ids mean something only to the suite."""

    def __init__(self, plan: "Plan") -> None:
        generator = np.random.default_rng(plan.data_seed)
        distinct = plan.distinct or plan.samples
        rows = np.arange(plan.samples) % distinct
        self._inputs = generator.uniform(-1, 1, (distinct, plan.net.sizes[0])).astype(np.float32)[rows]
        self._targets = generator.uniform(-1, 1, (distinct, plan.net.sizes[-1])).astype(np.float32)[rows]
        self._targets[list(plan.outliers)] = _OUTLIER
        self._augment = plan.augment
        if plan.bad_target is not None:
            self._targets[plan.bad_target[0]] = float(plan.bad_target[1])

    def __len__(self) -> int:
        return len(self._inputs)

    def __getitem__(self, index: int) -> Sample:
        noise = random.randrange(1024) * 1024 + int(np.random.randint(1024)) if self._augment else 0
        # The id carries the draws to the probe, so that no adapter has to.
        tagged = np.array(index + len(self) * noise, np.int64)
        return tagged, self._inputs[index] + np.float32(noise % 1021 / 4096), self._targets[index].copy()


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One start of a training job. Fields made by `feature` are listed in `TrainerPart.supports`."""

    directory: str = ""
    """The run's folder. Give it to the framework as it is spelled: it may be relative.

    With `--store` it is an s3:// URL. The trainer part's other methods then get a local copy of its objects.
    """
    steps: int = 0
    """Stop when this many updates are done in total, counting earlier starts."""
    net: Net = field(default_factory=Net)
    samples: int = 24
    batch_size: int = 4
    learning_rate: float = 0.01
    seed: int = 0
    """For the framework's generator. The suite has seeded `random` and `numpy.random` with it."""
    data_seed: int = 1
    augment: bool = False
    """The dataset draws from `random` and `numpy.random`. This and `data_seed` act through `dataset()`."""
    bad_target: tuple[int, str] | None = None
    """A sample's index, and "nan" or "inf" for its targets. It acts through `dataset()` too."""
    outliers: tuple[int, ...] = ()
    """Samples whose gradients overflow float16, though their loss is finite. It acts through `dataset()`."""
    distinct: int | None = None
    """The samples' values repeat after so many. It acts through `dataset()`."""

    epochs: int | None = feature(None)
    """Stop after this many epochs, in place of `steps`."""
    endless: bool = feature(False)
    """Train on `endless_batches()`, in place of a loader over `dataset()`."""
    save_every: int | None = feature(None)
    keep: int | None = feature(None)
    """How many snapshots to keep; None keeps all."""
    resume: bool = feature(False)
    """The folder is an earlier start's: resume from it as the framework's docs say."""
    keep_best: bool = feature(False)
    """Report `probe.score` at each update, and also keep the snapshot with the lowest."""
    save_on_error: bool = feature(False)
    background: bool = feature(False)
    """Write snapshots while training goes on."""
    log: bool = feature(False)
    """Have the framework's own file logger record `probe.score` or the loss, as often as it can."""
    hooks: tuple[Hook, ...] = feature(())
    """Register each, in this order, to call `probe.fired`."""
    cleanup: bool = feature(False)
    """Register an error hook that calls `probe.on_error` and a finalizer that calls `probe.on_finalize`.

    A finalizer is a hook that the framework's docs say runs however training ends.
    """
    shuffle: bool = feature(False)
    workers: int = feature(0)
    dropout: float = feature(0.0)
    """Dropout after the first tanh. Also give `probe.update` its `draws`."""
    halve_every: int | None = feature(None)
    """Use the framework's schedule to halve the learning rate after every so many updates."""
    accumulate: int = feature(1)
    """Use the framework's accumulation, for one update from so many batches. The probe sees each batch."""
    graph: bool = feature(False)
    """Train through the captured model, and take dropout's `draws` from a captured graph too.

    Call the model once on `example_inputs()` before anything is restored, so that a restart loads into a
    graph that has already run. Calls must not fall back to eager mode.
    """
    precision: Literal["float16", "bfloat16"] | None = feature(None)
    """Ask for mixed precision as the docs do, and call `probe.computed` in each step. The loss is float32."""
    loss_scale: LossScale | None = feature(None)
    """Use the framework's dynamic loss scaling, with float16. Also give `probe.update` its `loss_scale`."""
    average: float | None = feature(None)
    """The decay of the framework's moving average of the weights, which follows every update.

    Also give `probe.update` its `average`.
    """
    patience: int | None = feature(None)
    """Use the framework's early stopping on `probe.score`, checked after every `batches_per_epoch`."""

    @property
    def batches_per_epoch(self) -> int:
        return -(-self.samples // self.batch_size)

    def example_inputs(self) -> Array:
        return np.ones((self.batch_size, self.net.sizes[0]), np.float32)

    def dataset(self) -> Samples:
        return Samples(self)

    def endless_batches(self) -> Iterator[Sample]:
        """NumPy batches of `(ids, inputs, targets)`, with no length and no end."""
        dataset = self.dataset()
        rows = [dataset[index] for index in range(self.batch_size)]
        ids, inputs, targets = (np.stack(column) for column in zip(*rows, strict=True))
        for _ in range(_FAR_PAST_ANY_LIMIT):
            yield ids.copy(), inputs.copy(), targets.copy()
        raise Runaway


class Probe(ABC):
    """How a run tells the suite what it does. Its methods may raise: let the exception propagate."""

    is_timed: bool = False
    """True under `trainconform bench`, which ends the run itself.

    Then give `update` no weights, `{}`, and leave out other work that serves only the probe.
    """

    @abstractmethod
    def update(
        self,
        done: int,
        ids: ArrayLike,
        learning_rate: float,
        weights: Mapping[str, Array],
        draws: ArrayLike | None = None,
        *,
        loss_scale: float | None = None,
        average: Mapping[str, Array] | None = None,
    ) -> None:
        """Call from the training step, before it computes anything.

        `done` is the framework's own count of finished updates, 0 at a fresh start. With `Plan.dropout`,
        `draws` is the output of the model's dropout layer for a row of 32 ones, at this moment. With
        `Plan.loss_scale`, `loss_scale` is the scale that this step will use. With `Plan.average`, `average`
        is the averaged weights, or None while there are none.
        """

    def computed(self, output: Array) -> None:  # noqa: B027
        """With `Plan.precision`: the last dense layer's output in this step, in the dtype that it has.

        Take it from the layer, as with a forward hook, since a wrapper may convert the model's output.
        """

    def stepped(self) -> None:  # noqa: B027
        """Optional: call when an update has been computed, and before it is saved.

        `trainconform bench` then times a save apart from its step. With `Plan.hooks` it needs no such call.
        """

    @property
    @abstractmethod
    def score(self) -> float:
        """The metric of the step under way, for `Plan.keep_best` and `Plan.patience`. Lower is better."""

    @abstractmethod
    def fired(self, hook: Hook, name: str = "") -> None:
        """A hook was called. `name` is the one that the framework knows it by, if it has names."""

    @abstractmethod
    def on_error(self) -> None: ...

    @abstractmethod
    def on_finalize(self) -> None: ...


@dataclass(frozen=True)
class Snapshot:
    step: int
    """How many updates were done when it was taken, by its name or its contents."""
    path: Path
    """A file or a folder; of several files, the one with the weights. List a copy such as `last` too."""


def find_snapshots(directory: Path, pattern: str) -> list[Snapshot]:
    """The entries whose name matches `pattern`, oldest first. The pattern's first group is the step."""
    matches = [(re.fullmatch(pattern, path.name), path) for path in directory.glob("*")]
    found = [Snapshot(int(match[1]), path) for match, path in matches if match]
    return sorted(found, key=lambda snapshot: snapshot.step)


@dataclass(frozen=True)
class LogRow:
    position: int
    """The step or the epoch, as the log numbers it."""
    value: float


class TrainerPart(Part, ABC):
    has_loop: bool = True
    """False if the framework leaves the loop to its user. What a loop does is then not graded.

    That is `trainer.*`, `snapshot.saves-at-end`, `resume.step-count`, `resume.triggers-once`,
    `resume.sigterm` and `resume.interrupt`.
    """

    one_slot: bool = False
    """True if each save replaces the one snapshot. `Plan.keep` is then to be ignored, and is not graded."""

    keeps_all: bool = False
    """True if the framework never deletes a snapshot. `Plan.keep` is then to be ignored, and not graded."""

    def _accepts(self, name: str) -> bool:
        return super()._accepts(name) or (name == "keep" and (self.one_slot or self.keeps_all))

    @abstractmethod
    def train(self, plan: Plan, probe: Probe) -> Mapping[str, Array]:
        """Run the plan, as a user's script would, and return the final weights."""

    def snapshots(self, directory: Path) -> Sequence[Snapshot]:
        """The snapshots in a run's folder, which a kill may have left. Skip one whose step is unknown."""
        raise absent("trainer.snapshots")

    def weights(self, snapshot: Snapshot) -> Mapping[str, Array]:
        """The weights that the framework loads from a snapshot."""
        raise absent("trainer.snapshots")

    def logs(self, directory: Path) -> Sequence[Sequence[LogRow]]:
        """The rows of each log that `Plan.log` has left in a run's folder, in the file's order."""
        raise absent("trainer.logs")
