"""Correct ways to save on several ranks that are unlike the reference's and the plain backend's."""

import hashlib
import os
import pickle
import tempfile
import uuid
from pathlib import Path

from odd_ranks import with_trainer

from plain.rank_trainer import PlainRankTrainer
from trainconform.backend import Snapshot

_SLOT = 1 << 16


class Synchronous(PlainRankTrainer):
    supports = tuple(name for name in PlainRankTrainer.supports if name != "background")


@with_trainer
class GathersOnFirstRank(Synchronous):
    """The others do not wait for the write, and learn of its failure only when rank 0 is gone."""

    def save(self):
        states = self.peers.exchange(self.state())
        if self.rank == 0:
            (draft := self.draft_for(self.done)).mkdir(parents=True, exist_ok=True)
            (draft / "all").write_bytes(pickle.dumps(states))
            self.publish(draft, self.folder / f"step-{self.done}")
            self.rotate()

    def is_shard_sound(self, snapshot, rank):
        return True

    def read(self, path, rank):
        return pickle.loads((path / "all").read_bytes())[rank]


@with_trainer
class SharesOneFile(Synchronous):
    """Each rank writes its own range, as with MPI-IO. All raise if any range is damaged."""

    def write(self, folder, state):
        folder.mkdir(parents=True, exist_ok=True)
        data = pickle.dumps(state).ljust(_SLOT - 16)
        with os.fdopen(os.open(folder / "all", os.O_CREAT | os.O_WRONLY), "wb") as file:
            file.seek(self.rank * _SLOT)
            file.write(data + hashlib.md5(data).digest())

    def slot(self, path, rank):
        return (path / "all").read_bytes()[rank * _SLOT :][:_SLOT]

    def read(self, path, rank):
        return pickle.loads(self.slot(path, rank))

    def is_shard_sound(self, snapshot, rank):
        data = self.slot(snapshot.path, rank)
        return hashlib.md5(data[:-16]).digest() == data[-16:] and self.is_of_its_step(snapshot, rank)

    def agree(self, is_sound):
        if not super().agree(is_sound):
            raise ValueError("the newest snapshot is damaged")
        return True


@with_trainer
class HasNoCommit(Synchronous):
    """No barrier and no manifest: a folder with a random name counts once it has every rank's file."""

    keeps_all = True

    def save(self):
        name = self.peers.exchange(f"step-{self.done}-{self.peers.size}-{uuid.uuid4().hex}")[0]
        self.write(self.folder / "drafts")
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / "drafts" / f"rank-{self.rank}").rename(self.folder / name / f"rank-{self.rank}")

    def snapshots(self, directory):
        parts = {path: path.name.split("-") for path in directory.glob("step-*")}
        whole = [path for path in parts if len(list(path.iterdir())) == int(parts[path][2])]
        return sorted((Snapshot(int(parts[path][1]), path) for path in whole), key=lambda each: each.step)


class MovesItsShardIn(Synchronous):
    """No write goes to the run's folder."""

    def write(self, folder, state=None):
        with tempfile.TemporaryDirectory() as scratch:
            super().write(Path(scratch), state)
            folder.mkdir(parents=True, exist_ok=True)
            Path(scratch, f"rank-{self.rank}").rename(folder / f"rank-{self.rank}")


@with_trainer
class WritesInTheTemporaryFolder(MovesItsShardIn):
    """As fsspec's transactions do."""


@with_trainer
class WritesOutOfSight(MovesItsShardIn):
    def train(self, plan, probe):
        tempfile.tempdir = str(Path(plan.directory).parent)
        return super().train(plan, probe)


@with_trainer
class TrainsOnceInAProcess(Synchronous):
    has_trained = False

    def train(self, plan, probe):
        cls = type(self)
        if cls.has_trained:
            raise RuntimeError("the framework is already initialized")
        cls.has_trained = True
        return super().train(plan, probe)


@with_trainer
class Nondeterministic(Synchronous):
    def average(self, gradients):
        return super().average(gradients) + self.peers.exchange(os.getpid() % 1000 / 1000)[0]


@with_trainer
class ForgetsItsMoments(Synchronous):
    """That is another clause's violation."""

    def own_state(self, path):
        return super().own_state(path) | {"adam": self.adam.state}


@with_trainer
class WarnsOfDamage(Synchronous):
    """It prints a line, and starts over."""

    def resume(self):
        newest = self.snapshots(self.folder)[-1]
        if self.agree(self.is_sound(newest)):
            self.restore(newest.path)
        elif self.rank == 0:
            print("the snapshot is damaged, so training starts over")
