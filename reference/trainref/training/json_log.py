"""The extension that logs reported numbers as JSON lines, with each step once across restarts."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainref.distributed.environment import current_group
from trainref.storage import Location, local_path
from trainref.training.extension import Extension
from trainref.training.log_file import DiskLog, LogFile
from trainref.training.reporter import RunningMeans, numbers_in
from trainref.training.trainer import Trainer


class JsonLog(Extension):
    """Each time its trigger fires, appends a line to `out/filename`.

    A line has "iteration", "epoch", "elapsed_time", and the mean of each number reported since the line
    before. NaN and infinity are written as the strings "nan", "inf" and "-inf". At the start of a run,
    another job's lines, and those of steps that it is about to make again, are moved to files beside it. Of
    several ranks, rank 0 writes, and the numbers are its own.
    """

    name = "log"
    _leaves_updater_alone = True

    def __init__(self, filename: str | os.PathLike[str] = "log.jsonl") -> None:
        self._file: LogFile[Any] | None = None
        self._filename = local_path(filename, "filename, which is a name within `out`,")

    def initialize(self, trainer: Trainer) -> None:
        self._means = RunningMeans()
        self._counted_iteration, self._written_iteration = 0, trainer.updater.state.iteration
        self._counted_names: list[str] = []
        self._first_line: str | None = None
        self._file = _open(trainer.out / self._filename) if current_group().rank == 0 else None

    def _after_restore(self, trainer: Trainer) -> None:
        if self._file is None:
            return
        if trainer.updater.state.iteration == 0:
            self._file.begin_job()
        else:
            # The saved step's own line goes too if it came after the save: it is about to be written again.
            self._file.resume_job(self._written_iteration, self._first_line)
        self._first_line = self._file.first_line()

    def _observe(self, trainer: Trainer) -> None:
        # A step is seen twice when the loader's end shows only after it.
        iteration = trainer.updater.state.iteration
        counted = self._counted_names if iteration == self._counted_iteration else []
        self._means.add({name: value for name, value in trainer.observation.items() if name not in counted})
        self._counted_iteration, self._counted_names = iteration, list(trainer.observation)
        if trainer._only_epoch_ended and self._written_iteration == iteration:
            self._complete_last_line(trainer)

    def _complete_last_line(self, trainer: Trainer) -> None:
        """Add what was reported at a late epoch end to the line that its step has already written."""
        state = trainer.updater.state
        values = self._take_means() | {"iteration": state.iteration, "epoch": state.epoch}
        if self._file is not None:
            self._file.update_last(values)
            self._first_line = self._file.first_line()

    def _take_means(self) -> dict[str, Any]:
        means, self._means = self._means.result(), RunningMeans()
        return {name: mean if math.isfinite(mean) else str(mean) for name, mean in means.items()}

    def __call__(self, trainer: Trainer) -> None:
        state = trainer.updater.state
        line: dict[str, Any] = {
            "iteration": state.iteration,
            "epoch": state.epoch,
            "elapsed_time": round(trainer.elapsed_time, 6),
        }
        for name, mean in self._take_means().items():
            line.setdefault(name, mean)
        text = json.dumps(line)
        if self._file is not None:
            self._file.append(text)
        self._first_line = self._first_line or text
        self._written_iteration = state.iteration

    def _before_save(self) -> None:
        if self._file is not None:
            self._file.flush()

    def finalize(self, trainer: Trainer) -> None:
        if self._file is not None:
            self._file.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "sums": self._means.sums,
            "weights": self._means.weights,
            "counted_iteration": self._counted_iteration,
            "counted_names": self._counted_names,
            "written_iteration": self._written_iteration,
            "first_line": self._first_line,
        }

    def set_state_dict(self, state: Mapping[str, Any]) -> None:
        self._means.sums, self._means.weights = numbers_in(state["sums"]), dict(state["weights"])
        self._counted_iteration, self._counted_names = state["counted_iteration"], state["counted_names"]
        self._written_iteration = state["written_iteration"]
        self._first_line = state.get("first_line")


def _open(path: Location) -> LogFile[Any]:
    if isinstance(path, Path):
        return DiskLog(path)
    from trainref.training.stored_log import StoredLog

    return StoredLog(path)
