"""The extension that shows progress on standard error: a live bar on a terminal, plain lines elsewhere."""

from __future__ import annotations

import datetime
import math
import sys
import time
from typing import TYPE_CHECKING, Any

from trainref.distributed.environment import current_group
from trainref.training.extension import Extension
from trainref.training.reporter import numbers_in
from trainref.training.trainer import Trainer
from trainref.training.triggers import LimitTrigger

if TYPE_CHECKING:
    from rich.live import Live

_SECONDS_BETWEEN_FRAMES = 0.1
_SECONDS_BETWEEN_LINES = 10.0


class ProgressBar(Extension):
    """Shows the iteration, the epochs done, the speed, the time left and the latest reported numbers."""

    name = "progress_bar"
    priority = 0  # after the extensions that report something
    _leaves_updater_alone = True

    def initialize(self, trainer: Trainer) -> None:
        self._latest: dict[str, Any] = {}
        self._total = _total_iterations(trainer)
        self._first_iteration = trainer.updater.state.iteration
        self._started = time.monotonic()
        self._is_shown = current_group().rank == 0
        self._live = _start_live_display() if self._is_shown else None
        self._pause = _SECONDS_BETWEEN_LINES if self._live is None else _SECONDS_BETWEEN_FRAMES
        self._next_draw = -math.inf

    def _observe(self, trainer: Trainer) -> None:
        self._latest.update(trainer.observation)

    def __call__(self, trainer: Trainer) -> None:
        if time.monotonic() >= self._next_draw:
            self._draw(trainer)

    def finalize(self, trainer: Trainer) -> None:
        try:
            if not trainer._in_update:
                self._observe(trainer)
            self._draw(trainer)
        finally:
            if self._live is not None:
                self._live.stop()

    def _draw(self, trainer: Trainer) -> None:
        if not self._is_shown:
            return
        status = self._status(trainer)
        values = "  ".join(f"{name} {number:.4g}" for name, number in numbers_in(self._latest).items())
        if self._live is None:
            print(f"{status}  {values}".rstrip(), file=sys.stderr, flush=True)
        else:
            frame = _frame(trainer.updater.state.iteration, self._total, status, values)
            self._live.update(frame, refresh=True)
        self._next_draw = time.monotonic() + self._pause

    def _status(self, trainer: Trainer) -> str:
        state = trainer.updater.state
        of_total = "" if self._total is None else f"/{self._total}"
        parts = [f"iteration {state.iteration}{of_total}", f"epoch {state.epoch}"]
        steps, seconds = state.iteration - self._first_iteration, time.monotonic() - self._started
        if steps > 0 and seconds > 0:
            speed = steps / seconds
            parts.append(f"{speed:,.1f} it/s" if speed >= 1 else f"{1 / speed:.1f} s/it")
            if self._total is not None and state.iteration < self._total:
                left = math.ceil((self._total - state.iteration) * seconds / steps)
                parts.append(f"{datetime.timedelta(seconds=min(left, 10**9))} left")
        return "  ".join(parts)


def _total_iterations(trainer: Trainer) -> int | None:
    stop = trainer.stop_trigger
    if not isinstance(stop, LimitTrigger):
        return None
    per_unit = 1 if stop.unit == "iteration" else trainer.updater.updates_per_epoch
    return stop.limit * per_unit if per_unit else None


def _start_live_display() -> Live | None:
    if not sys.stderr.isatty():
        return None
    from rich.console import Console
    from rich.live import Live

    console = Console(stderr=True)
    if console.is_dumb_terminal:
        return None
    # What is printed meanwhile goes above the bar, unless standard output leads somewhere else.
    live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())
    live.start()
    console.show_cursor(True)  # A killed job could not bring it back.
    return live


def _frame(done: int, total: int | None, status: str, values: str) -> Any:
    from rich.console import Group
    from rich.progress_bar import ProgressBar as Bar
    from rich.table import Table
    from rich.text import Text

    row = Table.grid(padding=(0, 2))
    row.add_row(Bar(total=total, completed=done, width=20), Text(status))
    return Group(row, Text(values)) if values else row
