"""What runs in the backend's process. It times itself, reports, and halts until it is told to go on.

No span includes a halt, so neither the pipe nor anything that the benchmark does meanwhile is billed.
"""

import contextlib
import ctypes
import os
import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain, count
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import numpy as np

from trainconform.backend import Array, Hook, LoaderPart, LoaderPlan, Plan, Probe, TrainerPart, Unsupported
from trainconform.backend.part import AdapterError, check_supported
from trainconform.bench.workloads import CostlyRows, seconds_for_each
from trainconform.harness import link, processes
from trainconform.harness.verdict import under_test
from trainconform.harness.waiting import TICK

SOCKET = "bench.socket"
# For a tuner to settle, and for Grain, whose workers are slow until they have filled their buffers.
_WARM_UP_BATCHES = 256
_LEAD_IN = 0.05


@dataclass(frozen=True)
class Halt:
    seconds: float
    """Since the last halt; or for one step or row, if many were counted."""
    done: int | None = None
    """The count of updates at a step's start. None at its end."""
    has_weights: bool = False
    """The adapter has read the weights for the probe, though it need not."""
    workers: int | None = None


class _Line:
    def __init__(self, make_part: Callable[[], Any]) -> None:
        # If memory runs out, the kernel is to end the job and not some other program.
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        processes.adopt_orphans()
        self._connection = Client(SOCKET)
        self._connection.send(os.getpid())
        self._connection.recv()
        self.part = make_part()
        random.seed(0)
        np.random.seed(0)

    def halt(self, report: object) -> None:
        """Meanwhile, answer each function that is sent with its value for the part."""
        while True:
            self._connection.send(report)
            link.send(link.MessageKind.HEARTBEAT)
            while not self._connection.poll(4 * TICK):
                link.send(link.MessageKind.HEARTBEAT)
            if (question := self._connection.recv()) is None:
                return
            report = question(self.part)


class _TimedProbe(Probe):
    """Halts at the first step's start that comes `window` seconds or more after the last halt."""

    is_timed = True
    score = 0.0

    def __init__(self, line: _Line, window: float) -> None:
        self._line, self._window = line, window
        self._steps, self._released = 0, time.perf_counter()

    def update(
        self, done: int, ids: Any, learning_rate: float, weights: Mapping[str, Array], *_: Any, **__: Any
    ) -> None:
        self._steps += 1
        if (seconds := time.perf_counter() - self._released) >= self._window:
            self._halt(Halt(seconds / self._steps, int(done), len(weights) > 0))

    def stepped(self) -> None:
        if not self._window:
            self._halt(Halt(time.perf_counter() - self._released))

    def _halt(self, report: Halt) -> None:
        if not self._window:
            _release_free_memory()
        self._line.halt(report)
        self._steps, self._released = 0, time.perf_counter()

    def fired(self, hook: Hook, name: str = "") -> None:
        self.stepped()

    def on_error(self) -> None:
        """No plan here asks for it."""

    def on_finalize(self) -> None:
        """No plan here asks for it."""


def _release_free_memory() -> None:
    """What glibc has kept from a step would hide a save's memory, or be taken for it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def train(make_part: Callable[[], TrainerPart], plan: Plan, window: float = 0.0) -> None:
    """With no `window`, halt at the start of each step, and at its end if the adapter tells of that."""
    line = _Line(make_part)
    check_supported(line.part, plan)
    with under_test("training"):
        line.part.train(plan, _TimedProbe(line, window))
    raise AdapterError(f"train() returned long before the {plan.steps} steps of its plan")


def is_listed(folder: Path, step: int, part: TrainerPart) -> bool:
    """True also if the adapter cannot tell."""
    try:
        return any(snapshot.step == step for snapshot in part.snapshots(folder))
    except Unsupported:
        return True


def load(make_part: Callable[[], LoaderPart], plan: LoaderPlan, is_tuned: bool) -> None:
    line, rows = _Line(make_part), CostlyRows()
    part: LoaderPart = line.part
    check_supported(part, plan)
    with under_test("loading"):
        if is_tuned:
            part.autotune(True, _WARM_UP_BATCHES)
        loader = part.build(rows, plan)
        batches = chain.from_iterable(part.epoch(loader, number) for number in count())
        # Only here: turning a batch into an array is the adapter's work.
        found, expected = part.array(next(batches)).shape, (plan.batch_size, len(rows[0]))
        if found != expected:
            raise AdapterError(f"expected a batch of shape {expected}; found {found}")
        for _ in range(_WARM_UP_BATCHES):
            next(batches)
        while True:
            seconds_for_each(batches, _LEAD_IN)  # what was read ahead would seem free
            seconds = seconds_for_each(batches) / plan.batch_size
            line.halt(Halt(seconds, workers=int(part.workers(loader)) if is_tuned else None))
