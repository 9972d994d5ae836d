"""A trainer on a ShardedStream with uneven shards: killed, and resumed with other workers and ranks."""

import json
import textwrap
from collections import Counter

import pytest

from reference.distributed.launching import launch

SIZES = (23, 1, 0, 13)
PRELUDE = """
import json, os, sys
from pathlib import Path
import numpy as np
import trainref
from trainref import nn
from trainref.io import DataLoader, ShardedStream
from trainref.optimizer import Adam
from trainref.training import Evaluator, Snapshot, StandardUpdater, Trainer, report

OUT = Path(sys.argv[1])
trainref.distributed.init_parallel_env()
RANK = trainref.distributed.get_rank()

class Noting(StandardUpdater):
    def update_core(self, ids):
        with open(OUT / f"seen{RANK}", "a") as file:
            print(json.dumps([self.state.epoch, self.state.iteration, RANK, ids.tolist()]), file=file)
        self.optimizer.clear_grad()
        (self.model(ids.astype("float32").reshape([-1, 1])) ** 2).mean().backward()
        self.optimizer.step()

def loader(workers=0, **options):
    files = sorted(OUT.parent.glob("*.jsonl"))
    stream = ShardedStream(files, transform=json.loads, **{"shuffle_buffer": 6} | options)
    return DataLoader(stream, batch_size=3, num_workers=workers)

def train(workers=0, kill_at=None, **options):
    trainref.seed(0)
    model = trainref.DataParallel(nn.Linear(1, 4))
    updater = Noting(model, Adam(0.1, parameters=model.parameters()), loader(workers, **options))
    trainer = Trainer(updater, (2, "epoch"), OUT)
    trainer.extend(Snapshot(), trigger=(1, "iteration"))
    if kill_at:
        kill = lambda _: RANK or updater.state.iteration != kill_at or os.kill(os.getpid(), 9)
        trainer.extend(kill, trigger=(1, "iteration"), priority=-200)
    trainer.run()
    RANK or print([parameter.tolist() for parameter in model.parameters()])
"""


@pytest.fixture(autouse=True)
def shards(tmp_path):
    rows = iter(range(sum(SIZES)))
    for index, size in enumerate(SIZES):
        (tmp_path / f"{index}.jsonl").write_text("".join(f"{next(rows)}\n" for _ in range(size)))


def run(out, ranks, code, succeeds=True):
    out.mkdir(exist_ok=True)
    done = launch(ranks, "-c", PRELUDE + textwrap.dedent(code), out)
    assert (done.returncode == 0) == succeeds, done.stderr
    return done


def steps(out):
    """A step that a kill has undone was run twice, and counts once."""
    lines = {line for path in out.glob("seen*") for line in path.read_text().splitlines()}
    return sorted(map(json.loads, lines))


@pytest.mark.parametrize(("ranks", "last"), [(1, 13), pytest.param(2, 7, marks=pytest.mark.mpi)])
def test_kills_and_other_worker_counts_leave_the_same_steps_and_weights(ranks, last, tmp_path):
    straight = run(tmp_path / "straight", ranks, "train()")
    assert max(iteration for epoch, iteration, *_ in steps(tmp_path / "straight") if epoch == 0) == last - 1
    for workers, kill_at in ((2, 3), (0, last), (1, last + 2)):
        run(tmp_path / "killed", ranks, f"train({workers}, {kill_at})", succeeds=False)
    assert run(tmp_path / "killed", ranks, "train(3)").stdout == straight.stdout != ""
    assert steps(tmp_path / "killed") == steps(tmp_path / "straight")


@pytest.mark.mpi
def test_other_rank_counts_train_on_each_row_once(tmp_path):
    run(tmp_path / "job", 1, "train(2, 2)", succeeds=False)
    run(tmp_path / "job", 3, "train(0, 4)", succeeds=False)
    run(tmp_path / "job", 2, "train(1)")
    for number in (0, 1):
        rows = Counter(row for epoch, *_, ids in steps(tmp_path / "job") if epoch == number for row in ids)
        assert rows == Counter(range(sum(SIZES)))


@pytest.mark.mpi
def test_ranks_whose_streams_differ_are_refused(tmp_path):
    done = run(tmp_path / "job", 2, "train(seed=RANK)", succeeds=False)
    assert "seed is 0 on rank 0 and 1 on rank 1" in done.stderr
    assert not steps(tmp_path / "job")


@pytest.mark.mpi
def test_an_evaluator_takes_the_mean_over_all_ranks(tmp_path):
    code = """
        class Mean(Evaluator):
            def evaluate_core(self, ids):
                report("id", ids.astype("float64").mean())

        mean = Mean(nn.Linear(1, 1), loader()).evaluate()["id"]
        assert abs(mean - 18) < 1e-9, mean
    """
    run(tmp_path / "job", 2, code)
