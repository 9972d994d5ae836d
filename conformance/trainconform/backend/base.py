"""The class that an adapter's author subclasses and names on the command line."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainconform.backend.graph import GraphPart
from trainconform.backend.loader import LoaderPart
from trainconform.backend.monitor import MonitorPart
from trainconform.backend.parallel import ParallelPart
from trainconform.backend.part import NotRun, absent
from trainconform.backend.state import StatePart
from trainconform.backend.tensor import TensorPart
from trainconform.backend.text import TextPart
from trainconform.backend.trainer import TrainerPart


class Missing(NotRun):
    """This machine lacks something, so the run is incomplete. The message says what to install.

    An adapter's own `NotRun` means the same. A clause's does not: there a control has failed.
    """


@dataclass(frozen=True)
class Glue:
    """A job that the framework leaves to its user and the adapter does. Clauses are ids or globs."""

    text: str
    touches: Sequence[str] = ()
    """The clauses that use it. Their results say so."""
    does: Sequence[str] = ()
    """The clauses that would grade the glue and not the framework. They are `unsupported`."""


@dataclass(frozen=True)
class Option:
    """A documented setting of the framework that may change a verdict.

    A listed clause that the default set-up violates is graded again on `backend`, a "module:Class".
    The outcome stays the default's, and the result says "passes with NAME" if it does.
    """

    name: str
    backend: str
    clauses: Sequence[str]


class Backend:
    """A framework under test. Set `name` and `version`, and override the parts that it has.

    Import the framework at the top of the adapter's module: that happens once, and each scenario
    then runs in a fork. Do nothing there, or in `__init__`, that starts CUDA or threads: see `start`.
    """

    name: str = ""
    version: str = ""
    packages: Mapping[str, str] = {}
    """Versions of other packages whose behaviour is graded."""
    devices: Collection[str] = ("cpu",)
    stores: Collection[str] = ()
    """("s3",) if the framework's docs offer remote checkpoints, and `train` takes a URL as its directory."""
    paddle_conventions: bool = False
    """Whether the framework claims the clauses of level `paddle`."""
    fork_safe: bool = True
    """False if a fork after the import is unsafe. Each scenario then imports afresh."""
    options: Sequence[str] = ()
    """Each setting that is not the framework's default, for the report."""
    glue: Sequence[str | Glue] = ()
    """Each job that the framework leaves to its user and the adapter does, for the report."""
    documented_options: Sequence[Option] = ()
    """Settings that the framework's docs offer, and that may change a verdict."""
    framework_lacks: Mapping[str, str] = {}
    """What the framework does not have, each with why. A key is a part, or its method or plan field.

    Examples are "text", "loader.get_state" and "trainer.hooks". features.py has them all.
    """
    adapter_lacks: Mapping[str, str] = {}
    """Likewise, what the framework has, or may have, but the adapter does not drive."""
    known_deviations: str | Path | None = None
    """A TOML file that ships with the adapter."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device

    def use_store(self) -> None:
        """With `--store`, called once after `__init__`. Import the S3 client here, and make no connection.

        It may add to `packages` and `options`, for the report.
        """

    def warm_up(self) -> None:
        """Called once before the clauses' forks. Fill here the caches that each of them would fill alike.

        Run no job, since a restart must inherit nothing from one. A benchmark does not call this.
        """

    def start(self) -> None:
        """Start `self.device`. Each child and each rank calls this once, before its part is made.

        Raise `NotRun`, with the cause and the fix, if the device is missing; never fall back to another.
        It is tried once before any clause, and a failure then ends the run.
        """

    def state(self) -> StatePart:
        raise absent("state")

    def trainer(self) -> TrainerPart:
        raise absent("trainer")

    def loader(self) -> LoaderPart:
        raise absent("loader")

    def monitor(self) -> MonitorPart:
        raise absent("monitor")

    def tensor(self) -> TensorPart:
        raise absent("tensor")

    def parallel(self) -> ParallelPart:
        raise absent("parallel")

    def graph(self) -> GraphPart:
        raise absent("graph")

    def text(self) -> TextPart:
        raise absent("text")
