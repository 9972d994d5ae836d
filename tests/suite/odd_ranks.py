"""Parallel parts that are unusual or broken. None has a fault that a clause may report."""

import json
import mmap
import os
import signal
import socket
import sys
import threading
import time
import uuid
from dataclasses import replace
from pathlib import Path

from like_a_gpu import Driver
from plain import PlainBackend
from plain.parallel import PlainParallel
from plain.rank_trainer import PlainRankTrainer
from trainconform.backend import ParallelPart
from trainconform.harness import network, waiting


def backend_of(part, **members):
    return type(part.__name__, (PlainBackend,), {"parallel": lambda _: part(), **members})


def with_trainer(trainer):
    return backend_of(type(trainer.__name__, (PlainParallel,), {"trainer_class": trainer}))


def tell(**facts):
    """One file in the folder `$RANK_LOG` for each call."""
    path = Path(os.environ["RANK_LOG"], uuid.uuid4().hex)
    path.write_text(json.dumps({"pid": os.getpid(), **facts}))
    path.rename(path.with_suffix(".json"))


# Correct


@backend_of
class Tells(PlainParallel):
    def join(self, world, rank):
        tell(rank=rank, size=world.size, network=str(Path("/proc/self/ns/net").readlink()))
        return super().join(world, rank)


@backend_of
class SleepingRanks(PlainParallel):
    def join(self, world, rank):
        time.sleep(4)
        return super().join(world, rank)


class StarvedRanks(SleepingRanks):
    """As if the ranks had been ready to run all that time."""

    def parallel(self):
        waiting.run_queue_waits = lambda: {1: time.monotonic()}
        return super().parallel()


class Spawned(Tells):
    fork_safe = False


class UsesTheDriver(PlainParallel):
    def build(self, plan):
        Driver.use()
        return super().build(plan)


OnADevice = backend_of(UsesTheDriver, start=lambda _: Driver.start())


@backend_of
class RefusesUnused(PlainParallel):
    """One rank raises, and leaves the others waiting."""

    def reduce(self, replica):
        if len(replica.local) < len(replica.values) and replica.peers.size > 1:
            raise RuntimeError("w1 got no gradient")
        return super().reduce(replica)


@backend_of
class HasNoLauncher(PlainParallel):
    launch_command = ParallelPart.launch_command


@backend_of
class StartsSlowly(PlainParallel):
    """A short timeout would end its healthy jobs."""

    def set_timeout(self, seconds):
        self.timeout = 2 if seconds > 2 else 0

    def build(self, plan):
        time.sleep(0.1 * self.peers.rank)
        return super().build(plan)


@with_trainer
class FirstRankSavesAlone(PlainRankTrainer):
    """It waits for nobody, is busy for a while in mid-save, and restarts the epoch."""

    def save(self):
        if self.rank == 0:
            (path := self.folder / f"step-{self.done}").mkdir(parents=True)
            began = time.process_time()
            while time.process_time() < began + 0.05:
                pass
            self.write(path)
            self.rotate()

    def is_sound(self, snapshot):
        return self.is_shard_sound(snapshot, 0)

    def own_state(self, path):
        return self.read(path, 0) | {"unread": []}


# Broken


@backend_of
class Typo(PlainParallel):
    def step(self, replica):
        if replica.plan.sharded and replica.plan.groups and replica.peers.rank == 1:
            replica.setp()
        super().step(replica)


@backend_of
class ForgetsToClip(PlainParallel):
    def build(self, plan):
        return super().build(replace(plan, clip_norm=None))


@backend_of
class AllAreFirst(PlainParallel):
    def join(self, world, rank):
        return 0


@backend_of
class DiesJoining(PlainParallel):
    def join(self, world, rank):
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().join(world, rank)


@backend_of
class NeverJoins(PlainParallel):
    def join(self, world, rank):
        threading.Event().wait()


@backend_of
class BadLauncher(PlainParallel):
    def launch_command(self, world, script):
        return [sys.executable, "-c", "raise SystemExit('no such option')"]


@backend_of
class FailsAtExit(PlainParallel):
    def leave(self):
        sys.exit(3)


@backend_of
class UnnamedSharding(PlainParallel):
    sharding = ""


@with_trainer
class NeverTrains(PlainRankTrainer):
    def train(self, plan, probe):
        raise ValueError("no such option")


@with_trainer
class Unseeded(PlainRankTrainer):
    def batch(self):
        self.generator.random(1 + int.from_bytes(os.urandom(2)))
        return super().batch()


@backend_of
class HangsWithSharedMemory(PlainParallel):
    def backward(self, replica, batches):
        with (path := Path("/dev/shm", f"odd-{uuid.uuid4().hex}")).open("wb+") as file:
            file.truncate(8)
            self.memory = mmap.mmap(file.fileno(), 8)
        tell(memory=str(path))
        threading.Event().wait()


# On a machine with no private network. The harness is only told so: nothing leaves the namespace.


class Confined(PlainBackend):
    def __init__(self, device):
        super().__init__(device)
        network.is_private = lambda: False


class Undeclared(Confined):
    def parallel(self):
        part = super().parallel()
        part.loopback_only = False
        return part


@backend_of
class ListensEverywhere(PlainParallel):
    def join(self, world, rank):
        assert network.is_private()
        self.listener = socket.create_server(("", world.ports[rank]))
        return super().join(world, rank)
