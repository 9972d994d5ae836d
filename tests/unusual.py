"""Correct backends with habits of their own, which a careless clause would take for faults."""

import atexit
import gc
import logging
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from plain import PlainBackend, PlainState, PlainTrainer
from plain.loader import PlainLoader
from plain.model import Half
from trainconform.backend import Snapshot, Unsupported


def having(name, part):
    return type(part.__name__, (PlainBackend,), {name: lambda _: part()})


class _SlowGarbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        threading.Event().wait(30)


class _LeavesSlowGarbage(PlainLoader):
    """As torch does, whose abandoned iterator waits for its workers when it is collected."""

    def epoch(self, loader, number):
        gc.collect()
        try:
            yield from super().epoch(loader, number)
        except Exception:
            _SlowGarbage()
            raise


LeavesSlowGarbage = having("loader", _LeavesSlowGarbage)


class _NestedLoops(PlainTrainer):
    """It returns at the step limit, before that epoch's hooks."""

    def call_hooks(self):
        for hook in self.plan.hooks:
            by_epoch = hook.unit == "epoch"
            if self.is_due(hook.period * (self.per_epoch if by_epoch else 1)) and not (
                by_epoch and self.done == self.limit()
            ):
                self.probe.fired(hook)


class _RefusesAnotherOrder(PlainState):
    def get_optimizer_state(self, optimizer):
        return super().get_optimizer_state(optimizer) | {"order": np.array(list(optimizer.parts))}

    def set_optimizer_state(self, optimizer, state):
        if state.pop("order").tolist() != list(optimizer.parts):
            raise ValueError("the models are in another order")
        super().set_optimizer_state(optimizer, state)


class _RoundsAtRandom(PlainState):
    """It has no master weights, and only bfloat16."""

    def build_half(self, net, dtype):
        if dtype != "bfloat16":
            raise Unsupported("only bfloat16")
        self.random = np.random.default_rng(0)
        return super().build_half(net, dtype)

    def step(self, model, optimizer, inputs, targets):
        super().step(model, optimizer, inputs, targets)
        for bits in (value.view(np.uint32) for value in model.values.values() if isinstance(model, Half)):
            bits[...] = (bits + self.random.integers(2**16, size=bits.shape, dtype=np.uint32)) >> 16 << 16


class _OwnLogger(PlainState):
    def set_optimizer_state(self, optimizer, state):
        logger = logging.getLogger("framework")
        logger.propagate, logger.handlers = False, [logging.FileHandler(os.devnull)]
        if state.keys() != optimizer.state.keys():
            logger.warning("some moments are missing")
        optimizer.state |= state


class _LoadReport(PlainState):
    def set_state(self, model, state):
        report = {"loaded": [], "skipped": []}
        for key, target in self.live(model).items():
            fits = key in state and state[key].shape == target.shape
            target[...] = state[key] if fits else target
            report["loaded" if fits else "skipped"].append(key)
        return report


_CACHE = Path(tempfile.mkdtemp())
atexit.register(_CACHE.rmdir)


class _CacheFromImport(PlainTrainer):
    def check(self, plan):
        _CACHE.stat()


class _OneSlot(PlainTrainer):
    """With a limit of 1 it has one file, which each save replaces by a rename."""

    def write(self, step, state):
        self.write_part(self.folder / "draft", state["weights"] | {"step": step})
        self.sync(self.folder / "draft")
        (self.folder / "draft").replace(self.folder / "slot.npz")

    def snapshots(self, directory):
        return [Snapshot(int(np.load(path)["step"]), path) for path in directory.glob("slot.npz")]

    def weights(self, snapshot):
        return dict(np.load(snapshot.path))


class _NeverRotatesOlderStarts(PlainTrainer):
    """That is a fault, and another clause's: what piles up is whole."""

    def doomed(self, snapshots):
        return super().doomed([snapshot for snapshot in snapshots if snapshot.step > self.began])


class _DelaysItsNotice(PlainTrainer):
    def heed_sigterm(self):
        timer = threading.Timer(0.5, setattr, (self, "told_to_end", True))
        signal.signal(signal.SIGTERM, lambda *_: timer.start())


class _WaitsForHelperThreads(PlainTrainer):
    """As Orbax does, before it hands a save to the background."""

    def save(self):
        for _ in range(3):
            helper = threading.Thread(target=int)
            helper.start()
            helper.join()
        super().save()


class _FailedIterator:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        threading.Event().wait()


class _SlowToDropAFailedIterator(PlainLoader):
    """Its error comes at once. The clean-up, which stalls, is left to a later garbage collection."""

    def epoch(self, loader, number):
        gc.collect()
        try:
            yield from super().epoch(loader, number)
        except Exception as error:
            error.iterator = _FailedIterator()
            raise


class _NamesALogByTheSecond(PlainTrainer):
    def lock(self):
        super().lock()
        (self.folder / time.strftime("%H%M%S.log")).touch()


WaitsForHelperThreads = having("trainer", _WaitsForHelperThreads)
SlowToDropAFailedIterator = having("loader", _SlowToDropAFailedIterator)
DelaysItsNotice = having("trainer", _DelaysItsNotice)
NeverRotatesOlderStarts = having("trainer", _NeverRotatesOlderStarts)
NestedLoops = having("trainer", _NestedLoops)
RefusesAnotherOrder = having("state", _RefusesAnotherOrder)
RoundsAtRandom = having("state", _RoundsAtRandom)
OwnLogger = having("state", _OwnLogger)
LoadReport = having("state", _LoadReport)
CacheFromImport = having("trainer", _CacheFromImport)
OneSlot = having("trainer", _OneSlot)
NamesALogByTheSecond = having("trainer", _NamesALogByTheSecond)
