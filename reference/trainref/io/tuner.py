"""Chooses a worker count from the timings of batches that were being read anyway.

The tuner has no clock and starts nothing: timings go in, and `workers` says what to use next. It raises
the count while that clearly pays, and then lowers it while that costs next to nothing.
"""

import math
import sys
from collections.abc import Callable
from statistics import fmean, median
from typing import NamedTuple

_CLEAR_GAIN = 0.9  # more workers must bring a batch's cost below this share
_NO_LOSS = 1.03  # fewer workers may raise it by this factor
_MORE_CORES = 1.5  # workers that keep this many times the cores busy do run side by side
_STARVED = 0.03  # a consumer that waits for less of its time has nothing to gain
_SLOW_READING = 4  # reading that takes this many times a batch's cost rules out 0 workers
_TRIAL_BATCHES = 8
_TRIAL_SECONDS = 0.1
_WAITING_SECONDS = 0.001
_WAITING_SHARE = 0.25
_MAX_FOR_WAITING = 128
_LARGEST_STEP = 4  # for a dataset that waits; otherwise the count doubles
_SMALLEST_STEP = 1.25


class Timing(NamedTuple):
    """The times of one batch, in seconds."""

    workers: int  # the worker count when the batch was requested
    waited: float  # the training loop's wait for this batch
    consumed: float  # the training loop's work on the previous batch
    reading: float  # the time to fetch this batch
    idle: float  # the part of `reading` spent off the CPU


class _Trial(NamedTuple):
    workers: int
    cost: float
    consumed: float
    reading: float
    computing: float  # the part of `reading` spent on the CPU
    starved: bool
    mostly_computes: bool


class WorkerTuner:
    """Settles within `steps` batches on a count from `low` to `high`.

    It goes above `start` only as far as `affordable` allows, which it asks before each such trial.
    """

    def __init__(
        self,
        start: int,
        steps: int,
        cores: int,
        low: int = 0,
        high: int | None = None,
        prefetch: int = 2,
        affordable: Callable[[], int] = lambda: sys.maxsize,
    ) -> None:
        self.workers = self._start = start
        self._affordable = affordable
        self._room = sys.maxsize  # its latest answer
        self.done = False
        self._steps_left = steps
        self._longest_trial = max(2, steps // 8)
        self._cores = cores
        self._low = low
        self._high = min(max(cores, _MAX_FOR_WAITING), high or sys.maxsize)
        self._prefetch = prefetch
        self._min_idle = math.inf
        self._timings: list[Timing] = []
        self._seconds = 0.0  # their sum
        self._tried: dict[int, _Trial] = {}
        self._best: _Trial | None = None

    def record(self, timing: Timing) -> None:
        if self.done:
            return
        self._steps_left -= 1
        self._min_idle = min(self._min_idle, timing.idle)
        if timing.workers == self.workers:
            self._timings.append(timing)
            self._seconds += timing.waited + timing.consumed
            if trial := self._finished_trial():
                self._move_on(trial)
        if self._steps_left == 0:
            self._settle()

    @property
    def can_shed(self) -> bool:
        return self.workers > self._start

    def shed(self, most: int) -> None:
        """Lower the count that was settled on, but not below the one that the user asked for."""
        self.workers = min(self.workers, max(most, self._start, self._floor))

    @property
    def _floor(self) -> int:
        # If every batch waits, a worker can only help. Unlike a comparison of timings, this holds
        # whatever else the machine is doing.
        return max(self._low, int(self._min_idle >= _WAITING_SECONDS and self._room > 0))

    def _finished_trial(self) -> _Trial | None:
        # The first batches carry start-up costs, or were read ahead and seem free.
        timings = self._timings[max(1, self._prefetch * self.workers) :]
        # Workers deliver in bursts, so only whole rounds give a fair mean.
        if not timings or len(timings) % max(1, self.workers):
            return None
        is_due = len(timings) >= self._longest_trial
        is_due |= len(timings) >= _TRIAL_BATCHES and self._steps_left < self.workers  # no other round fits
        if not is_due and self._seconds < _TRIAL_SECONDS:
            return None  # workers read on while the tuner computes, which flatters a low count
        waited = fmean(timing.waited for timing in timings)
        # The median leaves out the steps that also evaluate or save.
        consumed = median(timing.consumed for timing in timings)
        cost = waited + consumed
        if not is_due and (len(timings) < _TRIAL_BATCHES or cost * len(timings) < _TRIAL_SECONDS):
            return None
        reading = fmean(timing.reading for timing in timings)
        idle = fmean(timing.idle for timing in timings)
        mostly_computes = idle <= _WAITING_SHARE * reading
        starved = waited > _STARVED * cost
        return _Trial(self.workers, cost, consumed, reading, reading - idle, starved, mostly_computes)

    def _move_on(self, trial: _Trial) -> None:
        self._tried[trial.workers] = trial
        self._timings.clear()
        self._seconds = 0.0
        best = self._best
        if best is None or self._beats(trial, best):
            best = self._best = trial
        untried = [count for count in self._candidates(best) if count not in self._tried]
        if untried:
            self.workers = untried[0]
        else:
            self._settle()

    def _beats(self, trial: _Trial, best: _Trial) -> bool:
        fewer, more = sorted((trial, best))
        if fewer.workers < self._floor or self._uses_more_cores(fewer, more):
            return trial is more
        return trial.cost < best.cost * (_CLEAR_GAIN if trial.workers > best.workers else _NO_LOSS)

    def _uses_more_cores(self, fewer: _Trial, more: _Trial) -> bool:
        """Compare the cores in use: a shared core's speed can halve between trials, which hides a gain."""
        if not (fewer.starved and fewer.mostly_computes and more.workers <= self._cores):
            return False
        is_clearly_slower = more.cost * _CLEAR_GAIN > fewer.cost
        busy_cores = more.computing / more.cost
        return not is_clearly_slower and busy_cores > _MORE_CORES * fewer.computing / fewer.cost

    def _candidates(self, best: _Trial) -> list[int]:
        """Counts worth a trial, the most promising first."""
        more = self._more(best) if best.starved else 0
        counts = [more] if more > best.workers else []
        fewer = max(best.workers // 2, self._floor)
        if self._least_cost(fewer) < best.cost * _NO_LOSS:
            counts.append(fewer)
        # With no transfer at all, 0 can win where 1 loses.
        if self._floor == 0 and best.reading < _SLOW_READING * best.cost:
            counts.append(0)
        return counts

    def _more(self, best: _Trial) -> int:
        more = max(2, 2 * best.workers)
        if above := [count for count in self._tried if count > best.workers]:
            if best.mostly_computes or min(above) <= more:
                return 0  # otherwise a long step may have passed over the best count
        elif not best.mostly_computes:
            # By Little's law, this many would keep up with the training step, or keep the cores busy.
            needed = best.reading / max(best.consumed, best.computing / self._cores, sys.float_info.epsilon)
            more = max(more, min(math.ceil(needed), _LARGEST_STEP * max(1, best.workers)))
        # A trial lets the batches that are under way arrive, reads ahead, and then takes a round or more.
        in_time = max(2, (self._steps_left - self._prefetch * self.workers) // (self._prefetch + 1))
        more = min(more, in_time, self._high, self._cores if best.mostly_computes else more)
        if more <= best.workers or in_time < _SMALLEST_STEP * best.workers:
            return 0
        self._room = max(self._start, self._affordable())
        return min(more, self._room)

    def _least_cost(self, workers: int) -> float:
        """Return the cost if a trial of fewer workers scaled perfectly, or 0 if there was none."""
        below = max((count for count in self._tried if count < workers), default=0)
        return self._tried[below].cost * below / workers if below else 0

    def _settle(self) -> None:
        best = self._best.workers if self._best else self.workers
        # After a long step, half as many may be enough. If no time is left to find out, take the fewer.
        is_cut_short = self.workers < best and self.workers not in self._tried
        if not (is_cut_short and self._least_cost(self.workers)):
            self.workers = best
        self.workers = max(self.workers, self._floor)
        self.done = True
