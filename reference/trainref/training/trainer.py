"""The training loop: a step, then each extension whose trigger fires, until the stop trigger fires."""

from __future__ import annotations

import logging
import math
import signal
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from trainref.arguments import check_type
from trainref.device import synchronize
from trainref.distributed.environment import current_group
from trainref.storage import PathArgument, locate, storage_of
from trainref.training import reporter
from trainref.training.batch_reader import stop_workers
from trainref.training.signals import StopSignals, exception_for
from trainref.training.triggers import IntervalTrigger, LimitTrigger, as_trigger
from trainref.training.updater import StandardUpdater

logger = logging.getLogger(__name__)

Hook = Callable[["Trainer"], object]
Trigger = Callable[["Trainer"], bool]
TriggerSpec = Trigger | tuple[int, str]

DEFAULT_TRIGGER = (1, "iteration")
# Higher priorities run first: a value is reported, then changed, then read.
PRIORITY_WRITER = 300
PRIORITY_EDITOR = 200
PRIORITY_READER = 100

_FINISHED = 1  # below every signal number, so that a signal takes precedence


@dataclass
class ExtensionEntry:
    """An extension, with the name, trigger and priority that it was added with."""

    name: str
    extension: Any
    trigger: Trigger
    priority: float

    def __post_init__(self) -> None:
        # Private hooks of the built-in extensions. `_observe` runs at every step, whatever the trigger says,
        # and `_ends_run` after it, as a further stop trigger. `_leaves_updater_alone` saves
        # `snapshot_on_error` another copy of the weights. `_fires_on_all_ranks` is for one that communicates.
        self.observe: Hook | None = getattr(self.extension, "_observe", None)
        self.ends_run: Trigger | None = getattr(self.extension, "_ends_run", None)
        self.fires_on_all_ranks: bool = getattr(self.extension, "_fires_on_all_ranks", False)
        self.leaves_updater_alone: bool = getattr(self.extension, "_leaves_updater_alone", False)

    @property
    def counts_epochs(self) -> bool:
        return isinstance(self.trigger, IntervalTrigger) and self.trigger.unit == "epoch"

    def call_hook(self, hook_name: str, *arguments: object) -> None:
        hook = getattr(self.extension, hook_name, None)
        if hook is not None:
            hook(*arguments)


class Checkpointer(ABC):
    """The points of the loop at which `Snapshot` is called, whatever its trigger says."""

    @abstractmethod
    def _before_training(self, trainer: Trainer, entries: list[ExtensionEntry]) -> list[ExtensionEntry]:
        """Restore the trainer's state, and return the extensions that had yet to run in the saved step."""

    @abstractmethod
    def _after_update(self, trainer: Trainer) -> None: ...

    @abstractmethod
    def _after_extension(self, trainer: Trainer, entry: ExtensionEntry) -> None: ...

    @abstractmethod
    def _after_step(self, trainer: Trainer) -> None:
        """After all extensions, and before the stop trigger."""

    @abstractmethod
    def _before_exit(self, trainer: Trainer) -> None: ...


class Trainer:
    """Runs `updater` until `stop_trigger`: a pair such as (10, "epoch"), a callable, or None for no end.

    `out` is the folder for snapshots and logs, or an s3://, gs:// or az:// URL. `observation` holds what the
    current step has reported.
    """

    def __init__(
        self,
        updater: StandardUpdater,
        stop_trigger: TriggerSpec | None = None,
        out: PathArgument = "result",
        extensions: Iterable[Hook] | None = None,
    ) -> None:
        check_type("updater", updater, StandardUpdater)
        self.updater = updater
        stop_trigger = _never if stop_trigger is None else stop_trigger
        self.stop_trigger: Trigger = as_trigger(stop_trigger, LimitTrigger)
        self.out = locate(out).absolute()
        self.observation: reporter.Observation = {}
        self.extensions: dict[str, ExtensionEntry] = {}

        self._has_run = False
        self._clock_zero: float | None = None
        self._elapsed = 0.0
        self._in_update = False
        self._only_epoch_ended = False
        self._pending: list[ExtensionEntry] = []  # the extensions that have yet to run in this step
        self._further_stops: list[Trigger] = []
        self._snapshot: Checkpointer | None = None  # set by Snapshot.initialize
        for extension in extensions or ():
            self.extend(extension)

    @property
    def elapsed_time(self) -> float:
        """Seconds spent training, those of the runs that this one resumes included."""
        return self._elapsed if self._clock_zero is None else time.monotonic() - self._clock_zero

    def extend(
        self,
        extension: Hook,
        name: str | None = None,
        trigger: TriggerSpec | None = None,
        priority: float | None = None,
    ) -> None:
        """Add an extension. Higher priorities run first, and equal ones in the order of adding.

        What is left out comes from the extension's attributes. A name in use gets the suffix _1, _2, ...
        """
        if self._has_run:
            raise RuntimeError("extensions must be added before run()")
        if not callable(extension) or isinstance(extension, type):
            raise TypeError(f"an extension must be a function or a callable instance, found {extension!r}")
        if isinstance(extension, Checkpointer) and any(map(_is_snapshot, self.extensions.values())):
            raise ValueError("a trainer takes one Snapshot; to save at more moments, widen its trigger")
        if trigger is None:
            trigger = getattr(extension, "trigger", DEFAULT_TRIGGER)
        if priority is None:
            priority = getattr(extension, "priority", PRIORITY_READER)
        if isinstance(priority, bool) or not isinstance(priority, int | float) or math.isnan(priority):
            raise TypeError(f"an extension's priority must be a number, found {priority!r}")
        name = self._unused_name(_default_name(extension) if name is None else name)
        trigger = as_trigger(trigger, IntervalTrigger)
        self.extensions[name] = ExtensionEntry(name, extension, trigger, priority)

    def get_extension(self, name: str) -> Any:
        if name not in self.extensions:
            raise ValueError(f"there is no extension named {name!r}; there are {list(self.extensions)}")
        return self.extensions[name].extension

    def run(self) -> None:
        """Train to the end, from the newest snapshot if there is a Snapshot extension and it finds one.

        An error reaches the caller after every `on_error` and `finalize`. SIGTERM and Ctrl-C end the step,
        save, and raise SystemExit(143) or KeyboardInterrupt. A second Ctrl-C stops at once.
        """
        if self._has_run:
            raise RuntimeError("a Trainer runs once; make a new one to train further")
        self._has_run = True
        storage_of(self.out).make_folders(self.out)
        parameters = [parameter for model in self.updater.models.values() for parameter in model.parameters()]
        if current_group().size > 1 and parameters and all(each.reducer is None for each in parameters):
            warnings.warn("no model is wrapped in DataParallel, so each rank trains its own", stacklevel=2)
        entries = sorted(self.extensions.values(), key=lambda entry: -entry.priority)
        initialized: set[str] = set()
        errors: list[BaseException] = []

        with StopSignals() as signals, reporter.collecting():
            try:
                # Snapshot goes first: it locks the folder, and the others get to see the resumed counters.
                for entry in sorted(entries, key=_is_snapshot, reverse=True):
                    entry.call_hook("initialize", self)
                    initialized.add(entry.name)
                self._train(entries, signals)
            except BaseException as error:
                errors.append(error)
            entries = [entry for entry in entries if entry.name in initialized]
            if errors:
                errors += _call_each(entries, "on_error", self, errors[0], errors[0].__traceback__)
            self._elapsed, self._clock_zero = self.elapsed_time, None
            errors += _call_each(entries, "finalize", self)
            stop_workers(self.updater.dataloader)

        _raise_first(errors)
        # Rank 0's last save is on disk when any rank goes on.
        if received := max(current_group().all_gather_object("the end of a run", signals.received)):
            raise exception_for(received)

    def _train(self, entries: list[ExtensionEntry], signals: StopSignals) -> None:
        updater, snapshot = self.updater, self._snapshot
        unfinished = [] if snapshot is None else snapshot._before_training(self, entries)
        for entry in entries:
            entry.call_hook("_after_restore", self)
        self._further_stops = [entry.ends_run for entry in entries if entry.ends_run is not None]
        first_iteration = updater.state.iteration
        self._clock_zero = time.monotonic() - self._elapsed
        reporter.target.set(self.observation)
        self._run_extensions(unfinished)

        while not (ending := self._reason_to_end(signals)):
            self._in_update = True
            # A loader with no length shows its end only now. Then epoch triggers get a round of their own.
            self._only_epoch_ended = updater._end_exhausted_epoch()
            if not self._only_epoch_ended:
                self.observation = {}
                reporter.target.set(self.observation)
                updater.update()
            self._in_update = False
            self._pending = entries
            if snapshot is not None:
                snapshot._after_update(self)
            self._run_extensions(entries)

        synchronize()  # an error that a GPU finds in the last steps belongs to this run
        if snapshot is not None:
            snapshot._before_exit(self)
        if ending != _FINISHED:
            signals.received = max(signals.received, ending)
        elif updater.state.iteration == first_iteration > 0 and current_group().rank == 0:
            logger.warning("The job is already finished, at iteration %d; no step was made", first_iteration)
        if ending == signal.SIGINT:
            current_group().barrier("the save after Ctrl-C")  # an exception on one rank ends them all
            raise KeyboardInterrupt

    def _reason_to_end(self, signals: StopSignals) -> int:
        """Return the highest signal number on any rank, else _FINISHED if any is finished, else 0."""
        if self._snapshot is not None:
            self._snapshot._after_step(self)
        own = signals.received or (_FINISHED if self._is_finished() else 0)
        return max(current_group().all_gather_object("the end of a step", own))

    def _is_finished(self) -> bool:
        further = self._further_stops
        return self.stop_trigger(self) or (bool(further) and any(ends_run(self) for ends_run in further))

    def _run_extensions(self, entries: list[ExtensionEntry]) -> None:
        for done, entry in enumerate(entries, start=1):
            if entry.observe is not None:
                entry.observe(self)
            if self._only_epoch_ended and not entry.counts_epochs:
                continue
            fires = entry.trigger(self)
            if entry.fires_on_all_ranks:
                # A trigger may read a clock or a local loss, which differ between ranks.
                fires = current_group().any(f"the trigger of {entry.name!r}", fires)
            if fires:
                self._pending = entries[done:]
                entry.extension(self)
                if self._snapshot is not None:
                    self._snapshot._after_extension(self, entry)
        self._pending = []

    def _unused_name(self, wanted: str) -> str:
        if not isinstance(wanted, str) or not wanted:
            raise TypeError(f"an extension's name must be a non-empty string, found {wanted!r}")
        name, repeats = wanted, 0
        while name in self.extensions:
            repeats += 1
            name = f"{wanted}_{repeats}"
        return name


def _never(trainer: Trainer) -> bool:
    return False


def _default_name(extension: object) -> str:
    names = (getattr(extension, attribute, None) for attribute in ("name", "default_name", "__name__"))
    return next((name for name in names if name is not None), type(extension).__name__)


def _is_snapshot(entry: ExtensionEntry) -> bool:
    return isinstance(entry.extension, Checkpointer)


def _call_each(entries: list[ExtensionEntry], hook_name: str, *arguments: object) -> list[BaseException]:
    """Call a hook on every extension, whatever any of them raises, and return what they raised."""
    errors = []
    for entry in entries:
        try:
            entry.call_hook(hook_name, *arguments)
        except BaseException as error:
            error.add_note(f"Raised by {hook_name} of extension {entry.name!r}.")
            errors.append(error)
    return errors


def _raise_first(errors: list[BaseException]) -> None:
    if not errors:
        return
    first, *later = errors
    for error in later:
        if error is not first:
            logger.error("Cleaning up after %r failed too", first, exc_info=error)
            first.add_note(f"Cleaning up failed too: {error!r}")
    raise first
