"""The extension that saves training, and resumes it as if it had never stopped.

A snapshot is always taken at a consistent point: after an update, or after one of the extensions that follow
it. It lists the extensions that had yet to run in that step, and a resume runs those first. If one of them
fires after the step was saved, the step is saved again, so that it does not fire twice.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from trainref.arguments import flag
from trainref.device import synchronize
from trainref.device.transfer import HostBuffers
from trainref.distributed.agreement import failing_together
from trainref.distributed.environment import current_group
from trainref.serialization import frozen_copy
from trainref.storage import Location
from trainref.training import ranks
from trainref.training.background import BackgroundCall
from trainref.training.divergence import DivergenceCheck
from trainref.training.extension import Extension
from trainref.training.implicit_state import ImplicitState
from trainref.training.retention import Retention
from trainref.training.sharded_save import ShardedSave, with_local_shards
from trainref.training.snapshot_folder import SnapshotFolder, State
from trainref.training.trainer import Checkpointer, ExtensionEntry, Trainer
from trainref.training.trainer_state import frozen_stop_state, restore_extensions, trainer_state

logger = logging.getLogger(__name__)


class Snapshot(Extension, Checkpointer):
    """Saves to `out/checkpoints` when its trigger fires, at the end, and on SIGTERM or Ctrl-C, and resumes
    from there. Weights that are no longer finite are not saved: they fail the job with FloatingPointError.

    max_size: how many of the newest snapshots to keep, or -1 for all.
    snapshot_on_error: after an error, save the last completed step. A failed step may have changed anything,
        so this keeps a copy of the state in memory, and renews it at every step.
    keep_best: the name of a reported value. The snapshot at which it was lowest, or highest with
        mode="max", is kept as well. A value that only some steps report is saved at each new best.
    background: copy the state, and write it in a thread while training goes on. The copy's memory is
        kept for the next save.

    On several ranks each writes its own shard, and the snapshot's file is a manifest that names them.
    """

    trigger = (1, "epoch")
    priority = -100
    name = "snapshot"
    _fires_on_all_ranks = True

    def __init__(
        self,
        max_size: int = 5,
        snapshot_on_error: bool = False,
        *,
        keep_best: str | None = None,
        mode: str = "min",
        background: bool = False,
    ) -> None:
        self._retention = Retention(max_size, keep_best, mode)
        self._saves_on_error = flag("snapshot_on_error", snapshot_on_error)
        self._in_background = flag("background", background)
        self._folder: SnapshotFolder | None = None
        self._is_running = False
        self._saved_iteration: int | None = None
        self._is_stale = False  # whether an extension has fired since the save
        self._last_consistent: _StateCopy | None = None
        self._in_flight: BackgroundCall | None = None
        self._buffers = HostBuffers()
        self._stop_state: Callable[[], State] = dict

    @property
    def best_path(self) -> Location | None:
        """The best snapshot by `keep_best`, during a run or after it, or None. Only rank 0 knows it."""
        if current_group().size == 1:
            self._wait()
        self._join()  # one rank may ask alone, so an error is left for all ranks to raise together
        return None if self._folder is None else self._folder.best_path()

    def initialize(self, trainer: Trainer) -> None:
        if self._is_running:
            raise RuntimeError("this Snapshot belongs to a trainer that is still running")
        group = current_group()
        if self._saves_on_error and group.size > 1:
            raise ValueError("snapshot_on_error needs one rank, because a failed rank cannot join a save")
        self._implicit = ImplicitState(trainer)
        self._divergence = DivergenceCheck(trainer.updater)
        path = self._path = trainer.out / "checkpoints"
        if self._in_background and group.for_background() is None and group.rank == 0:
            warnings.warn(
                "MPI was started with less than MPI_THREAD_MULTIPLE, so training waits for each save",
                stacklevel=2,
            )
        folder = None
        try:
            with failing_together(group, "the locking of the snapshots"):
                if group.rank == 0:
                    folder = SnapshotFolder(path, self._retention, self._divergence.nan_weights)
            resumed = ranks.resume(trainer, path, folder)
        except BaseException:
            if folder is not None:
                folder.close()
            raise
        self._folder, self._is_running = folder, True
        state = None if resumed is None else resumed.state
        if resumed is not None and resumed.is_finite:
            self._divergence.trust_resumed()
        self._saved_iteration = None if state is None else state["iteration"]
        trainer._snapshot = self
        self._resumed = state or {}
        if state is not None and group.rank == 0:
            # It is a warning because Python hides lower levels by default.
            logger.warning("Resuming after iteration %d, from %s", state["iteration"], path)

    def __call__(self, trainer: Trainer) -> None:
        if trainer._in_update:
            raise RuntimeError("a snapshot cannot be taken in the middle of a step; use an extension")
        self._save(trainer, self._in_background)

    def on_error(self, trainer: Trainer, exc: BaseException, tb: TracebackType | None) -> None:
        try:
            self._collect()
        finally:
            if self._last_consistent is not None and self._last_consistent.iteration != self._saved_iteration:
                with suppress(OSError):  # it may be the very error, and the weights matter more
                    _flush_logs(trainer)
                self._write(self._last_consistent.on_host(), in_background=False)

    def finalize(self, trainer: Trainer) -> None:
        try:
            self._collect()
        finally:
            self._is_running, self._last_consistent, self._buffers = False, None, HostBuffers()
            if self._folder is not None:
                self._folder.close()

    def _before_training(self, trainer: Trainer, entries: list[ExtensionEntry]) -> list[ExtensionEntry]:
        self._implicit.record_start()
        state = self._resumed.get("trainer")
        return [] if state is None else restore_extensions(trainer, self._implicit, state, entries)

    def _after_restore(self, trainer: Trainer) -> None:
        self._divergence.record_start(self._resumed)
        self._resumed = {}
        self._seen_iteration, self._had_score, self._has_score = trainer.updater.state.iteration, True, True

    def _after_update(self, trainer: Trainer) -> None:
        if self._saves_on_error:
            self._last_consistent = self._copy_state(trainer)
        if self._in_flight is not None and current_group().any(
            "a background save", self._in_flight.is_done()
        ):
            self._wait()

    def _after_extension(self, trainer: Trainer, entry: ExtensionEntry) -> None:
        if self._saves_on_error:
            if self._last_consistent is not None and (entry.leaves_updater_alone or entry.extension is self):
                self._last_consistent.trainer_part = frozen_copy(trainer_state(trainer, self._implicit))
            else:
                self._last_consistent = self._copy_state(trainer)
        if self._saved_iteration == trainer.updater.state.iteration and entry.extension is not self:
            self._is_stale = True
            if current_group().size == 1:
                self._save_if_stale(trainer)

    def _after_step(self, trainer: Trainer) -> None:
        self._divergence.check_after_bad_loss(trainer.observation.get("loss"))
        if self._retention.keep_best and current_group().any("a new best", self._is_sparse_best(trainer)):
            self._save(trainer, self._in_background)
        self._save_if_stale(trainer)
        # A restart asks the stop trigger about this step again, so the last save has its state from before.
        if self._saved_iteration != trainer.updater.state.iteration:
            self._stop_state = frozen_stop_state(trainer)

    def _is_sparse_best(self, trainer: Trainer) -> bool:
        """Whether this step has a new best of a value that the last step lacked, like an evaluator's."""
        iteration = trainer.updater.state.iteration
        has_score = self._retention.keep_best in trainer.observation
        if iteration != self._seen_iteration:
            self._seen_iteration, self._had_score = iteration, self._has_score
        self._has_score = has_score or iteration == 0
        if not has_score or self._had_score or self._folder is None:
            return False
        self._join()
        return self._folder.would_be_best(trainer.observation)

    def _save_if_stale(self, trainer: Trainer) -> None:
        """With several ranks this runs only at the end of the step, because their extensions may differ."""
        is_saved = self._saved_iteration == trainer.updater.state.iteration
        if is_saved and current_group().any("the end of a saved step", self._is_stale):
            self._save(trainer, self._in_background)

    def _before_exit(self, trainer: Trainer) -> None:
        self._wait()
        if trainer.updater.state.iteration not in (0, self._saved_iteration):
            self._save(trainer, in_background=False, stop_trigger=self._stop_state())

    def _copy_state(self, trainer: Trainer) -> _StateCopy:
        updater = trainer.updater
        parts = frozen_copy(updater.state_dict()), frozen_copy(trainer_state(trainer, self._implicit))
        return _StateCopy(updater.state.iteration, *parts)

    def _save(self, trainer: Trainer, in_background: bool, **replaced: Any) -> None:
        if not self._is_running:
            raise RuntimeError("a Snapshot works only in a running trainer that was extended with it")
        _flush_logs(trainer)

        def own_state() -> State:
            return {
                **trainer.updater.state_dict(),
                "trainer": trainer_state(trainer, self._implicit) | replaced,
            }

        if current_group().size == 1:
            self._write(own_state(), in_background)
        else:
            self._write_shards(with_local_shards(trainer, own_state), trainer, in_background)

    def _write_shards(self, state: State, trainer: Trainer, in_background: bool) -> None:
        self._wait()
        background = current_group().for_background() if in_background else None
        save = ShardedSave(state, trainer, None if background is None else self._buffers)
        arguments = self._path, self._folder, self._divergence
        if background is None:
            save.run(current_group(), *arguments)
        else:
            self._in_flight = BackgroundCall(lambda: save.run(background, *arguments))
        self._saved_iteration, self._is_stale = state["iteration"], False

    def _write(self, state: State, in_background: bool) -> None:
        self._wait()
        folder = self._folder
        if folder is not None and in_background:
            on_host = frozen_copy(state, self._buffers)
            self._in_flight = BackgroundCall(lambda: self._add(folder, on_host()))
        elif folder is not None:
            self._add(folder, state)
        self._saved_iteration, self._is_stale = state["iteration"], False

    def _add(self, folder: SnapshotFolder, state: State) -> None:
        self._divergence.check(state)
        folder.add(state)

    def _join(self) -> BaseException | None:
        if self._in_flight is None:
            return None
        with current_group().waiting("the end of a background save"):
            return self._in_flight.wait()

    def _wait(self) -> None:
        try:
            self._collect()
        except Exception:
            # A GPU's error that the save has found would be raised again after the run. While cleaning up
            # it is left so, since the first error hides it.
            synchronize()
            raise

    def _collect(self) -> None:
        """Wait for the background save, if there is one, and raise its error here."""
        error = self._join()
        self._in_flight = None
        if error is not None:
            self._saved_iteration = None
            raise error


def _flush_logs(trainer: Trainer) -> None:
    """A resume will not log the saved steps again."""
    for entry in trainer.extensions.values():
        entry.call_hook("_before_save")


@dataclass
class _StateCopy:
    """The state in two parts, because an extension often changes only the trainer's."""

    iteration: int
    updater_part: Callable[[], State]
    trainer_part: Callable[[], State]

    def on_host(self) -> State:
        return {**self.updater_part(), "trainer": self.trainer_part()}
