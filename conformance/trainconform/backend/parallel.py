"""The parallel part: one model trained by several processes, its ranks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trainconform.backend.net import Array, Net
from trainconform.backend.part import Part, absent, feature
from trainconform.backend.trainer import TrainerPart


@dataclass(frozen=True)
class World:
    """One launch: how many ranks it has, and where they may find each other."""

    size: int
    folder: Path
    """Empty at first, and the same for all ranks: a place for a file store."""
    ports: tuple[int, ...]
    """Free on 127.0.0.1: one for each rank, and a last one for a store or a launcher."""


@dataclass(frozen=True)
class Batch:
    inputs: Array
    targets: Array
    bypass: bool = False
    """Leave out layer 1 and its tanh, so that `w1` and `b1` go unused. Only with `ReplicaPlan.unused`."""


@dataclass(frozen=True)
class Group:
    """Parameters, under `Net`'s names, with options of their own."""

    names: tuple[str, ...]
    rate_factor: float = 1.0
    """Their learning rate is the plan's times this."""
    weight_decay: float = 0.0
    """This times a parameter is added to its gradient, after any clipping."""


@dataclass(frozen=True, kw_only=True)
class ReplicaPlan:
    """One rank's model and optimizer. Fields made by `feature` are listed in `ParallelPart.supports`."""

    net: Net
    """Its initial weights may differ from rank to rank."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """SGD without momentum, or Adam with betas 0.9 and 0.999 and epsilon 1e-8."""
    learning_rate: float = 0.05
    alone: bool = False
    """Use no wrapper and no other rank. This is the control."""

    sharded: bool = feature(False)
    """Shard the optimizer, in the way that `ParallelPart.sharding` names."""
    groups: tuple[Group, ...] = feature(())
    """The optimizer's parameter groups. Each parameter is in one."""
    clip_norm: float | None = feature(None)
    """In `step`, clip the gradients to this global norm."""
    accumulate: int = feature(1)
    """How many batches `backward` gets."""
    unused: bool = feature(False)
    """Batches may have `bypass` set. Tell the wrapper, if its docs ask for that."""


class ParallelPart(Part, ABC):
    """The suite starts the ranks. Each calls `join`, and then the same methods in the same order.

    A replica is whatever holds a rank's model and optimizer. A rank builds many, one after the other.
    Never average, broadcast, gather or rotate for the framework.

    The process that launches the ranks also makes the part, without `Backend.start`, to read the
    attributes and to call `launch_command`.
    """

    sharding: str = ""
    """For the report: the stage and the class that `ReplicaPlan.sharded` stands for."""
    needs_launcher: bool = False
    """Ranks can start only through `launch_command`. Otherwise most are forks, which is quicker."""
    forks_under_launcher: bool = False
    """Importing the framework reads none of the launcher's variables. So a fork can take a rank's place."""
    loopback_only: bool = False
    """No rank or launcher listens beyond loopback. If False, they run only in a private network."""

    def launch_command(self, world: World, script: str) -> Sequence[str]:
        """The framework's own command that runs this Python file as each rank, with `sys.executable`."""
        raise absent("parallel.launch_command")

    def set_timeout(self, seconds: int) -> None:
        """Have `launch_command` and `join`, which follow, set the framework's limit on a wait for a rank."""
        raise absent("parallel.set_timeout")

    @abstractmethod
    def join(self, world: World, rank: int | None) -> int:
        """Set up communication, and return this process's rank as the framework tells it.

        `rank` is the one to take, or None under `launch_command`, whose launcher has chosen.
        """

    def leave(self) -> None:
        """What the docs ask for at the end of a script that went well."""

    @abstractmethod
    def build(self, plan: ReplicaPlan) -> Any:
        """A replica: a model that starts from `plan.net.weights()`, then wrapped, and its optimizer."""

    @abstractmethod
    def read(self, replica: Any) -> Mapping[str, Array]:
        """The whole weights as this rank has them, under `Net`'s names."""

    @abstractmethod
    def backward(self, replica: Any, batches: Sequence[Batch]) -> None:
        """Forward and backward on each batch, of its mean squared error over the number of batches.

        Accumulate as the docs say, such as under `no_sync` for all but the last.
        """

    @abstractmethod
    def gradients(self, replica: Any) -> Mapping[str, Array | None]:
        """This rank's gradients after `backward`, under `Net`'s names. Not asked of a sharded replica."""

    @abstractmethod
    def step(self, replica: Any) -> None:
        """Update the weights, and clear the gradients."""

    def save(self, replica: Any, folder: Path) -> None:
        """Save a sharded model and its optimizer in this empty folder, as the docs say."""
        raise absent("parallel.save")

    def load(self, replica: Any, folder: Path) -> None:
        """Load them, once all ranks have returned from `save`.

        Another number of ranks may have saved them. Raise `Unsupported` then, if the docs rule that out.
        """
        raise absent("parallel.save")

    def minimize(self, replica: Any, batch: Batch) -> None:
        """Paddle's `optimizer.minimize`, for a clause of level `paddle`."""
        raise absent("parallel.minimize")

    def trainer(self) -> TrainerPart:
        """A trainer whose `train` is one rank's part of a job, called after `join`.

        It wraps the model, and loads `plan.batch_size` samples for each rank through the distributed
        sampler. Hooks fire on every rank, before that step's snapshot. `snapshots` and `weights` are
        called in a process that has not joined.
        """
        raise absent("parallel.trainer")
