"""Faults of a save on several ranks that show only if it is killed, fails, is overtaken or is damaged."""

import contextlib
import shutil
import sys
from functools import partial
from pathlib import Path

from faulty.rank_jobs import Trusting, trainer_fails
from plain.rank_trainer import PlainRankTrainer
from trainconform.backend import Snapshot

kill_fails = partial(trainer_fails, "parallel.kill-during-save", needs_strace=True)
mixture_fails = partial(trainer_fails, "parallel.no-mixed-steps", needs_strace=True)
write_fails = partial(trainer_fails, "parallel.write-error", needs_strace=True)
damage_fails = partial(trainer_fails, "parallel.damaged-shard", needs_strace=True)


@kill_fails("rank 0 alone is killed before its first file operation, and the others after `delete")
class ClearsTheFolderIfARankIsLost(PlainRankTrainer):
    def commit(self, step):
        try:
            super().commit(step)
        except (EOFError, ConnectionError):
            shutil.rmtree(self.folder)
            raise


@kill_fails("3 ranks, a save every 2, keep 2; in the save at step 6, rank 2 is slow")
class WaitsForOneOtherRank(Trusting):
    """Without a barrier, so that a slow rank's file is still absent at the commit."""

    def save(self):
        path = self.folder / f"step-{self.done}"
        self.write(path)
        if self.rank == 0:
            while not (path / "written-1").exists():
                pass
            (path / "done").touch()
        else:
            (path / f"written-{self.rank}").touch()
        self.peers.exchange()
        if self.rank == 0:
            self.rotate()

    def snapshots(self, directory):
        return [each for each in super().snapshots(directory) if (each.path / "done").exists()]


@kill_fails("in the background save at step 6")
class WritesInPlaceInTheBackground(Trusting):
    def draft_for(self, step):
        return self.folder / f"step-{step}" if self.plan.background else super().draft_for(step)

    def publish(self, draft, path):
        if draft != path:
            super().publish(draft, path)


@kill_fails("in the save at step 2, rank 0 is slow, and all are killed after `make the folder")
class TakesAnyFolderForAnEarlierJob(PlainRankTrainer):
    def train(self, plan, probe):
        folder = Path(plan.directory)
        if plan.resume and list(folder.glob("*")) and not self.snapshots(folder):
            raise FileNotFoundError("there is no snapshot to resume from")
        return super().train(plan, probe)


class InPlace(Trusting):
    """Each rank replaces its own file atomically, and a snapshot counts once all are there."""

    def save(self):
        path = self.path_for(self.done)
        self.write(self.folder / "drafts")
        path.mkdir(exist_ok=True)
        (self.folder / "drafts" / f"rank-{self.rank}").rename(path / f"rank-{self.rank}")
        self.peers.exchange()

    def path_for(self, step):
        return self.folder / f"step-{step}"

    def snapshots(self, directory):
        return [each for each in super().snapshots(directory) if len(list(each.path.iterdir())) > 1]


@mixture_fails(
    "rank 0 is at step 2, with the weights of step 2; rank 1 is at step 4, with the weights of step 4"
)
class ReusesOneFolder(InPlace):
    one_slot = True

    def path_for(self, step):
        return self.folder / "step-0"

    def snapshots(self, directory):
        return [Snapshot(self.read(each.path, 0)["done"], each.path) for each in super().snapshots(directory)]


@mixture_fails("with a mixture of the weights of step 2 and step 4")
class JoinsHalvesOfTheWeights(ReusesOneFolder):
    def own_state(self, path):
        first, second = self.read(path, 0), self.read(path, 1)
        return first | {"weights": first["weights"] | {"w1": second["weights"]["w1"]}}


@mixture_fails("the steps after step 2: expected as from that save intact")
class JoinsMomentsOfAnotherStep(ReusesOneFolder):
    def own_state(self, path):
        return self.read(path, 0) | {"adam": self.read(path, 1)["adam"], "unread": []}


@mixture_fails("a killed save of step 4 is made again with other data")
class CountsAKilledSavesShard(InPlace):
    keeps_all = True


@mixture_fails("a new job with other data saves step 2 where an earlier job has")
class OverwritesAnEarlierJobsShards(InPlace):
    keeps_all = True

    def resume(self):
        whole = [each.path for each in self.snapshots(self.folder)]
        self.peers.exchange()
        for path in set(self.folder.glob("step-*")).difference(whole) if self.rank == 0 else ():
            shutil.rmtree(path)
        super().resume()


@write_fails("rank 1's disk is full at byte")
class IgnoresAnotherRanksError(PlainRankTrainer):
    def write(self, folder, state=None):
        with contextlib.suppress(*[OSError] * self.rank):
            super().write(folder, state)


@write_fails("in the background save at step 4, rank 0's disk is full")
class NeverAsksTheWriter(PlainRankTrainer):
    def wait_for(self, written):
        written.exception()


@write_fails("rank 1's disk is full at byte")
class CommitsBeforeItRaises(PlainRankTrainer):
    def save(self):
        try:
            self.write(self.draft_for(self.done))
        finally:
            if self.rank or not sys.exception():
                self.commit(self.done)


@trainer_fails("parallel.async-isolated", "rank 1, step 6, dropout's random draws")
class CopiesOnlyTheArrays(PlainRankTrainer):
    def state(self):
        return super().state() | ({"generator": self.generator} if self.rank else {})


@trainer_fails("parallel.async-isolated", "rank 1, weights that the restart begins with")
class CopiesTheWeightsOnFirstRank(PlainRankTrainer):
    def state(self):
        return super().state() | ({"weights": self.model.values} if self.rank else {})


@damage_fails("flipped; a restart")
class HasNoChecksums(PlainRankTrainer):
    def has_its_checksum(self, path):
        return True


@damage_fails("is swapped for the earlier save's step-2/rank-0; a restart what the ranks do")
class TakesAShardOfAnyStep(PlainRankTrainer):
    def is_of_its_step(self, snapshot, rank):
        return True


class ChecksItsOwnShard(PlainRankTrainer):
    def is_sound(self, snapshot):
        with contextlib.suppress(Exception):
            return self.is_shard_sound(snapshot, self.rank)
        return False

    def restore(self, path):
        state = self.own_state(path)
        self.model.values, self.adam.state = state.pop("weights"), state.pop("adam")
        vars(self).update(state)


@damage_fails(
    "what the ranks do: expected the same on all; actual: rank 0 resumes from step 2; rank 1 resumes"
)
class FallsBackAlone(ChecksItsOwnShard):
    def agree(self, is_sound):
        return is_sound


@damage_fails("rank 0 raises ValueError: the shard is damaged; rank 1 resumes from step 4")
class RaisesAlone(ChecksItsOwnShard):
    def agree(self, is_sound):
        if not is_sound:
            raise ValueError("the shard is damaged")
        return True
