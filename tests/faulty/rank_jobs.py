"""Faults of whole jobs on several ranks."""

import contextlib
import shutil
import sys
import threading
from pathlib import Path

from faulty.registry import fails
from plain import ranks
from plain.parallel import PlainParallel
from plain.rank_trainer import PlainRankTrainer
from trainconform.backend import ParallelPart


def trainer_fails(clause, evidence, needs_strace=False):
    def register(trainer):
        fails(clause, evidence, needs_strace)(
            type(trainer.__name__, (PlainParallel,), {"trainer_class": trainer})
        )
        return trainer

    return register


class Trusting(PlainRankTrainer):
    """Loads the newest snapshot without checking it."""

    def is_sound(self, snapshot):
        return True


@trainer_fails(
    "parallel.one-snapshot-per-step", "is late for save 8; a restart the restart: expected it succ"
)
class CommitsBeforeAllHaveWritten(Trusting):
    def save(self):
        self.write(self.folder / f"step-{self.done}")
        self.peers.exchange()
        if self.rank == 0:
            self.rotate()


@trainer_fails(
    "parallel.one-snapshot-per-step", "rank 1 is late for save 8; a restart rank 1, step 9, samples"
)
class FillsInForALateRank(Trusting):
    def save(self):
        for writes in (self.rank == 0, self.rank > 0):
            if writes:
                self.write(self.folder / f"step-{self.done}")
            self.peers.exchange()
        if self.rank == 0:
            self.rotate()

    def own_state(self, path):
        return self.read(path, self.rank if (path / f"rank-{self.rank}").exists() else 0)


@trainer_fails("parallel.one-snapshot-per-step", "snapshots left: expected [10, 12]; actual: [12]")
class CountsEachRanksFile(PlainRankTrainer):
    def rotate(self):
        for snapshot in self.snapshots(self.folder)[: -max(1, self.plan.keep // self.peers.size)]:
            shutil.rmtree(snapshot.path)


@trainer_fails("parallel.resume-per-rank", "rank 1, step 9, samples")
class ResumesFirstRanksPosition(PlainRankTrainer):
    def own_state(self, path):
        return super().own_state(path) | {"unread": self.read(path, 0)["unread"]}


@trainer_fails("parallel.resume-per-rank", "rank 1, step 9, dropout's random draws")
class ResumesFirstRanksGenerator(PlainRankTrainer):
    def own_state(self, path):
        return super().own_state(path) | {"generator": self.read(path, 0)["generator"]}


@trainer_fails("parallel.resume-per-rank", "rank 0, step 11, samples")
class ForgetsTheSamplersEpoch(PlainRankTrainer):
    def own_state(self, path):
        return super().own_state(path) | {"epoch": 1}


@trainer_fails("parallel.resume-per-rank", "rank 1, step 9, weights")
class RestoresMomentsOnFirstRank(PlainRankTrainer):
    def own_state(self, path):
        return super().own_state(path) | ({"adam": self.adam.state} if self.rank else {})


@trainer_fails("parallel.resume-other-world", "a restart on 3 the rest of the epoch: expected its 16 unread")
class StartsAnEpochOnOtherRanks(PlainRankTrainer):
    def share_anew(self, unread_by_rank):
        return []


@trainer_fails("parallel.resume-other-world", "1 of them are not among the next 21")
class DropsRowsThatDoNotDivide(PlainRankTrainer):
    def share_anew(self, unread_by_rank):
        rows = [row for unread in unread_by_rank for row in unread]
        return self.share_of(rows[: len(rows) - len(rows) % self.peers.size])


@trainer_fails("parallel.resume-other-world", "a restart on 2 the rest of the epoch: expected its 12 unread")
class LosesTheRowsOfALostRank(PlainRankTrainer):
    def share_anew(self, unread_by_rank):
        return super().share_anew(unread_by_rank[: self.peers.size])


class OtherLauncher(PlainParallel):
    options = ""

    def launch_command(self, world, script):
        code = f"import sys, ranks; sys.exit(ranks.launch({world.size}, {script!r}, {self.options}))"
        return ["env", "-C", str(Path(ranks.__file__).parent), sys.executable, "-B", "-c", code]


class Patient(OtherLauncher):
    """Its ranks wait for a lost peer to come back."""

    def reduce(self, replica):
        with contextlib.suppress(EOFError, ConnectionError):
            return super().reduce(replica)
        return threading.Event().wait()


@fails("parallel.rank-failure-ends-job", "it comes to an end; actual: ranks [0] still run")
class LeavesOthersHanging(Patient):
    options = "kills=False"


@fails("parallel.rank-failure-ends-job", "it comes to an end; actual: ranks [0, 1] still run")
class HangsAfterRaising(PlainParallel):
    """As MPI_Finalize does, it waits for ranks that are themselves waiting."""

    def join(self, world, rank):
        sys.excepthook = lambda *_: threading.Event().wait()
        return super().join(world, rank)


@fails("parallel.rank-failure-ends-job", "gets SIGKILL after step 2 the launcher's exit status")
class TakesASignalForSuccess(Patient):
    options = "passes_on=lambda status: status > 0"


@fails("parallel.hang-ends-job", "it comes to an end; actual: ranks [0, 1] still run")
class TimesOutOnlyAtTheStart(PlainParallel):
    def reduce(self, replica):
        replica.peers.timeout = None
        return super().reduce(replica)


@fails("parallel.hang-ends-job", "the other ranks' exit status: expected a failure")
class TakesATimeoutForTheEnd(PlainParallel):
    launch_command = ParallelPart.launch_command

    def reduce(self, replica):
        with contextlib.suppress(TimeoutError):
            return super().reduce(replica)
        sys.exit()
