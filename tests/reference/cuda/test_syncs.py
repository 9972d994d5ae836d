"""Training never makes the host wait, and each copy takes the road that it should."""

import threading

import numpy as np
import pytest

import trainref
from reference.cuda.job import assert_near, make_trainer, weights
from trainref import nn
from trainref.io import DataLoader
from trainref.optimizer import SGD, Adam
from trainref.static import FetchHandler, FetchHandlerMonitor, Scope
from trainref.training import JsonLog, Publisher, Snapshot


def syncs_while_training(trainer, counters):
    """The training thread's count after each step."""
    counts = []
    trainer.extend(
        lambda _: counts.append(counters.syncs_by_thread[threading.current_thread().name]), priority=-999
    )
    before = counters.syncs_by_thread[threading.current_thread().name]
    trainer.run()
    return [count - before for count in counts]


@pytest.mark.parametrize("accumulate", [None, 2])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_trainer_makes_no_sync(counters, tmp_path, workers, accumulate):
    trainer = make_trainer(tmp_path, 9, workers=workers, accumulate=accumulate)
    trainer.extend(JsonLog(), trigger=(100, "iteration"))
    trainer.extend(
        Snapshot(snapshot_on_error=True, background=True, keep_best="loss"), trigger=(3, "iteration")
    )
    assert syncs_while_training(trainer, counters) == [0] * 9
    assert {copy[::2] + copy[3:] for copy in counters.copies[-9:] if copy.direction == "d2h"} == {
        ("d2h", True, True)
    }


def test_only_a_logged_line_reads_the_loss(counters, tmp_path):
    trainer = make_trainer(tmp_path, 6)
    trainer.extend(JsonLog(), trigger=(3, "iteration"))
    assert syncs_while_training(trainer, counters) == [0, 0, 1, 1, 1, 2]


def test_a_monitor_gets_whole_steps_through_the_side_stream(counters, tmp_path):
    seen, steps, enough = [], {}, threading.Event()

    class Keeping(FetchHandler):
        def handler(self, values):
            seen.append(values)
            if len({int(each["step"]) for each in seen}) > 3:
                enough.set()

    trainer, scope = make_trainer(tmp_path, 1), Scope()
    trainer.stop_trigger = lambda _: enough.is_set()
    bias = trainer.updater.model.classes.bias
    steps[0] = bias.detach().clone()
    trainer.extend(lambda _: steps.update({trainer.updater.state.iteration: bias.detach().clone()}))
    trainer.extend(Publisher(scope))
    counters.copies.clear()
    with FetchHandlerMonitor(scope, Keeping({"bias": "classes.bias", "step": "iteration"}, 0.01)):
        assert not any(syncs_while_training(trainer, counters))
    assert {(copy.pinned, copy.on_side_stream) for copy in counters.copies if copy.direction == "d2h"} == {
        (True, True)
    }
    for values in seen:
        np.testing.assert_array_equal(values["bias"], steps[int(values["step"])])


def test_a_batch_is_one_copy_from_pinned_memory_on_a_side_stream(counters):
    class Pairs:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            row = trainref.full([3], index) + trainref.rand([1]) * 0
            assert row.place == trainref.CPUPlace()
            return {"row": row, "index": index, "name": "a"}

    counters.copies.clear()
    batches = list(DataLoader(Pairs(), batch_size=2))
    assert [(each.pinned, each.on_side_stream) for each in counters.copies if each.direction != "d2d"] == [
        (True, True)
    ] * 6
    assert [batch["row"][:, 0].tolist() for batch in batches] == [
        batch["index"].tolist() for batch in batches
    ]
    assert next(iter(DataLoader(Pairs(), places="cpu")))["row"].place == trainref.CPUPlace()


@pytest.mark.parametrize("kind", [SGD, Adam])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_bare_step_moves_nothing_to_or_from_the_host(counters, kind, dtype):
    model = nn.Sequential(nn.Linear(784, 10), nn.ReLU(), nn.Linear(10, 10)).astype(dtype)
    optimizer = kind(parameters=model.parameters(), grad_clip=nn.ClipGradByGlobalNorm(1))
    inputs, labels = trainref.rand([64, 784]).astype(dtype), trainref.randint(10, shape=[64])
    counters.copies.clear()
    syncs = counters.syncs
    for _ in range(3):
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.clear_grad()
    optimizer.state_dict()
    assert counters.syncs == syncs
    assert {copy.direction for copy in counters.copies} <= {"d2d"}
    launches = [
        count for name, count in counters.launches_by_kernel.items() if name.startswith(("adam", "sgd"))
    ]
    assert sum(launches) == 3 * (kind is Adam or dtype != "float32")


def test_a_background_save_with_no_room_for_a_copy_waits_instead(counters, tmp_path):
    trainer = make_trainer(tmp_path, 1)
    trainer.extend(lambda _: setattr(counters, "memory_limit", counters.live_bytes))
    trainer.extend(Snapshot(background=True), trigger=(1, "iteration"))
    assert syncs_while_training(trainer, counters) != [0]
    saved = trainref.load(tmp_path / "checkpoints/snapshot_iter_1.pdz", return_numpy=True)
    assert_near(saved["main_params"], weights(trainer), 0)
