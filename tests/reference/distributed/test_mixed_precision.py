"""Loss scaling, the weight average and early stopping on real ranks."""

import json

import pytest

import trainref
from reference.distributed.launching import launch

pytestmark = pytest.mark.mpi

PRELUDE = """
import itertools, json, sys, warnings
import pytest
from reference.distributed.jobs import *
from trainref.amp import GradScaler, auto_cast, decorate
from trainref.training import EarlyStopping, ExponentialMovingAverage, report
warnings.simplefilter("error")
dist.init_parallel_env()
"""

SKIPPING = """
def steps(sharded, level, is_by_hand, no_sync):
    model = trainref.DataParallel(decorate(Net(), level=level), comm_buffer_size=100 / 2**20)
    optimizer, scaler = make_adamw(model), GradScaler(init_loss_scaling=1024)
    if sharded:
        assert dist.group_sharded_parallel(model, optimizer, "os_g", scaler)[2] is scaler

    def update_core(step):
        with model.no_sync() if no_sync else nullcontext():
            with auto_cast():
                loss = model(rows(step), branch=RANK == 0) * 1e-5
            if step == 1 and RANK == SIZE - 1:  # in one shard, and the other ranks have no gradient for it
                loss = loss + model._layers.never.bias.astype("float32").sum() * 1e38
            if step == 2:  # infinities that add up to NaN
                loss = loss * (-1) ** RANK * 1e38
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.clear_grad()

    updater = StandardUpdater(model, optimizer, range(4), scaler=None if is_by_hand else scaler)
    updater.update_core, history = update_core, []
    for step in range(4):
        updater.update()
        history.append((bits(model), scaler.get_scale()))
    assert is_same_everywhere(history)
    assert [scale for _, scale in history] == [1024, 512, 256, 256]
    assert history[0][0] == history[1][0] == history[2][0] != history[3][0]
    return history

for level, is_by_hand, no_sync in itertools.product(["O1", "O2"], [True, False], [True, False]):
    assert steps(True, level, is_by_hand, no_sync) == steps(False, level, is_by_hand, no_sync)

# A parameter outside DataParallel overflows on one rank.
(model, optimizer), own, scaler = build(False), nn.Parameter(np.float32(1)), GradScaler()
scaler.scale(model(rows(0)) + own * (1e38 if RANK else 1)).backward()
scaler.step(optimizer)
scaler.step(AdamW(parameters=[own]))
scaler.update()
assert scaler.get_scale() == 32768

with pytest.raises(RuntimeError, match="loss scales differ"):
    GradScaler(init_loss_scaling=1 + RANK).step(optimizer)
with pytest.raises(ValueError, match="before wrapping"):
    decorate(model, level="O2")
"""

JOB = """
def updater(*arguments, accumulate):
    scaler = GradScaler(init_loss_scaling=2**20, incr_every_n_steps=2)
    return StandardUpdater(*arguments, accumulate=accumulate, amp="float16", scaler=scaler)

def job(out, steps):
    trainer = make_trainer(out, steps, updater=updater, accumulate=2)
    # The mean over the ranks is best at step 8, though rank 0's own score improves for ever.
    def score(_):
        step = trainer.updater.state.iteration
        report("score", abs(step - 8) + (SIZE > 1) * step * (2 if RANK else -2 * (SIZE - 1)))
    trainer.extend(score, priority=300)
    trainer.extend(average := ExponentialMovingAverage(0.5), priority=-200)
    trainer.extend(EarlyStopping("score", patience=3), trigger=(1, "iteration"), priority=-200)
    trainer.run()
    weights = {key: value.tolist() for key, value in average.state_dict()["parameters"].items()}
    found = [trainer.updater.state.iteration, trainer.updater.scaler.get_scale(), weights]
    assert is_same_everywhere(found)
    return found
"""


def run(ranks, code, *arguments):
    done = launch(ranks, "-c", PRELUDE + code, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_all_ranks_skip_the_same_steps(ranks):
    run(ranks, SKIPPING)


def test_the_state_continues_on_the_same_and_on_another_number_of_ranks(tmp_path):
    code = """
job(sys.argv[1] + "/cut", 9)
assert job(sys.argv[1] + "/cut", 20) == job(sys.argv[1] + "/straight", 20)
found = job(sys.argv[1] + "/moved", 9)
RANK or print(json.dumps(found))
"""
    at_the_cut = json.loads(run(2, JOB + code, tmp_path))
    assert at_the_cut[1] < 2**20
    snapshot = trainref.load(tmp_path / "moved/checkpoints/snapshot_iter_9.pdz")
    assert "parameters" not in snapshot["ranks"][0]["trainer"]["extensions"]["moving_average"]

    code = """
found = job(sys.argv[1], 9), job(sys.argv[1], 20)
RANK or print(json.dumps(found))
"""
    resumed, stopped = json.loads(run(3, JOB + code, tmp_path / "moved"))
    assert (resumed, stopped[0]) == (at_the_cut, 11)
    assert json.loads(run(1, JOB + code, tmp_path / "moved")) == [stopped, stopped]
