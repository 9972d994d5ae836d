"""A trainer that is resumed on another number of ranks."""

import json
import textwrap
from collections import Counter

import numpy as np
import pytest

import trainref
from reference.distributed.launching import launch
from trainref import nn
from trainref.training.gradients import mean_gradient_state

PRELUDE = """
import json, os, random, sys
from reference.distributed.jobs import *

class Noting(StandardUpdater):
    def update_core(self, batch):
        ids, = batch
        with open(f"{sys.argv[1]}/seen{RANK}", "a") as file:
            print(json.dumps([self.state.epoch, self.state.iteration, ids.tolist(), random.random(),
                              np.random.rand(), self.alike.random(), self.apart.random()]), file=file)
        self.model(ids.astype("float32").reshape([-1, 1])).sum().backward()
        if self._accumulate is None and self.state.epoch:  # all of the first epoch's gradients await a step
            self.optimizer.step()

def start(stop, size=2, sharded=False, accumulate=None, loader=None):
    random.seed(0)
    np.random.seed(RANK)
    data = TensorDataset([np.arange(48)])
    loader = loader or DataLoader(data, batch_sampler=DistributedBatchSampler(data, size, shuffle=True))
    model = trainref.DataParallel(nn.Linear(1, 4))
    optimizer = AdamW(0.1, parameters=model.parameters())
    if sharded:
        dist.group_sharded_parallel(model, optimizer, "os_g")
    trainer = Trainer(Noting(model, optimizer, loader, accumulate=accumulate), stop, sys.argv[1])
    trainer.updater.alike, trainer.updater.apart = random.Random(1), np.random.default_rng(RANK)
    trainer.extend(Snapshot(), trigger=(1, "iteration"))
    return trainer
"""


def run(out, ranks, code, succeeds=True):
    done = launch(ranks, "-c", PRELUDE + textwrap.dedent(code), out)
    assert (done.returncode == 0) == succeeds, done.stderr
    return done


def seen(out):
    return [json.loads(line) for path in out.glob("seen*") for line in path.read_text().splitlines()]


def rows_in(out, epoch):
    return Counter(row for number, _, ids, *_ in seen(out) if number == epoch for row in ids)


@pytest.mark.mpi
def test_changes_and_a_kill_within_an_epoch_train_on_each_row_once(tmp_path):
    run(tmp_path, 1, "start((3, 'iteration'), accumulate=2).run()")
    killed = """
        trainer = start((9, "iteration"), size=1, accumulate=2)
        trainer.extend(lambda _: RANK or os.kill(os.getpid(), 9), trigger=(5, "iteration"), priority=-200)
        trainer.run()
    """
    run(tmp_path, 3, killed, succeeds=False)
    run(tmp_path, 2, "start((2, 'epoch'), size=4, accumulate=2).run()")
    assert rows_in(tmp_path, 0) == rows_in(tmp_path, 1) == Counter(range(48))
    draws = seen(tmp_path)
    for alike, apart in [(3, 4), (5, 6)]:  # global generators, and the updater's own
        assert len({line[alike] for line in draws if line[1] == 4}) == 2  # in step: two batches
        assert len({line[apart] for line in draws}) == len(draws)


@pytest.mark.mpi
@pytest.mark.parametrize("sharded", [False, True])
def test_gradients_that_await_a_step_are_kept(tmp_path, sharded):
    run(tmp_path, 3, f"start((2, 'iteration'), sharded={sharded}).run()")
    code = """
        trainer = start((2, "iteration"))
        trainer.run()
        print(trainer.updater.model.parameters()[0].grad.tolist())
    """
    due = sum(rows_in(tmp_path, 0)) / 3
    np.testing.assert_allclose(json.loads(run(tmp_path, 1, code).stdout), [[due] * 4], rtol=1e-6)


@pytest.mark.mpi
def test_a_list_of_batches_is_refused_within_an_epoch(tmp_path):
    code = "start((2, 'iteration'), loader=[[to_tensor([row])] for row in range(RANK, 12, SIZE)]).run()"
    run(tmp_path, 2, code)
    assert "cannot change from 2 to 1 ranks 2 batches into an epoch" in run(tmp_path, 1, code, False).stderr


@pytest.mark.parametrize(
    ("by_rank", "mean"),
    [
        ([[[2, 4, 6]], None], [1, 2, 3]),  # local
        ([[[[1, 2]]], [[[3]]]], [1, 2, 3]),  # shares
        ([[[[1]]], None, [[[3]]]], [1, 0, 3]),
        ([[[2, 4, 6]], [[[3]]]], [1, 2, 6]),  # one rank has added local gradients to its share
        ([None, [[[2]]], None], "cannot be put together"),
    ],
)
def test_the_ranks_gradients_are_put_together(by_rank, mean):
    states = [{"weight": each and trainref.to_tensor(each, "float32"), "bias": None} for each in by_rank]
    if isinstance(mean, str):
        with pytest.raises(ValueError, match=mean):
            mean_gradient_state(nn.Linear(1, 3), states)
    else:
        found = mean_gradient_state(nn.Linear(1, 3), states)
        assert (found["weight"].tolist(), found["bias"]) == ([mean], None)
