"""A bad index is reported on a GPU too, and nothing that it spoilt is read or saved."""

import contextlib
import copy
import io
import pickle

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from reference.cuda.job import IDS, make_trainer
from reference.training.toy_job import saved
from trainref import nn, to_tensor
from trainref.optimizer import SGD
from trainref.training import Snapshot


def assign(x):
    x[to_tensor([2])] = 1
    return x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda x: F.embedding(to_tensor([0, 2]), x),
            ValueError,
            "the id 2 is out of range; expected 0 to 1",
        ),
        (lambda x: F.embedding(to_tensor([-1]), x), ValueError, "the id -1 is out of range"),
        (lambda x: F.one_hot(to_tensor([3]), 3), ValueError, "the id 3 is out of range"),
        (lambda x: F.cross_entropy(x, to_tensor([-100, 3])), ValueError, "the label 3 is out of range"),
        (lambda x: F.cross_entropy(x, to_tensor([0, 7]), reduction="sum"), ValueError, "the label 7 is out"),
        (lambda x: x[to_tensor([-3])], IndexError, "index -3 is out of bounds for axis 0 with size 2"),
        (lambda x: x[None, ..., to_tensor([3], "uint8")], IndexError, "index 3 .* axis 1 with size 3"),
        (lambda x: x[to_tensor([True, False]), to_tensor([4])], IndexError, "index 4 .* axis 1 with size 3"),
        (lambda x: x.astype("int64") ** to_tensor([1, -1, 2]), ValueError, "negative integer powers"),
        (lambda x: x.astype("int32") ** -1, ValueError, "negative integer powers"),
        (assign, IndexError, "index 2 is out of bounds for axis 0"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_bad_index_raises_once_by_the_next_read(gpu, device, call, error, message):
    trainref.set_device(device)
    with pytest.raises(error, match=message):
        call(trainref.ones([2, 3])).numpy()
    assert trainref.ones([3])[to_tensor([-3, 2])].tolist() == [1, 1]


WAYS_OUT = {
    "pickle": lambda x, path: pickle.dumps(x),
    "a parameter's pickle": lambda x, path: pickle.dumps(nn.Parameter(x)),
    "deepcopy": lambda x, path: copy.deepcopy(x).tolist(),
    "save": lambda x, path: trainref.save({"x": x}, path / "x.pdz"),
    "safetensors": lambda x, path: trainref.save({"x": x}, path / "x.safetensors"),
    "asarray": lambda x, path: np.asarray(x),
    "a NumPy function": lambda x, path: np.exp(x),
    "np.save": lambda x, path: np.save(io.BytesIO(), x),
    "a list of tensors": lambda x, path: to_tensor([x, x]),
    "repr": lambda x, path: repr(x),
    "item": lambda x, path: x.sum().item(),
    "cpu": lambda x, path: x.cpu(),
    "pin_memory": lambda x, path: x.pin_memory(),
    "a host tensor's set_value": lambda x, path: to_tensor([[0.0]], place="cpu").set_value(x),
    "a host layer's load": lambda x, path: nn.Embedding(1, 1).to("cpu").set_state_dict({"weight": x}),
    "async_write": lambda x, path: trainref.async_write(
        x, to_tensor([[0.0]], place="gpu_pinned"), [0], [1]
    ).wait(),
    "the size of a selection": lambda x, path: x[x > 0].shape,
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_no_way_off_the_gpu_skips_the_check(gpu, tmp_path, way):
    spoilt = F.embedding(to_tensor([5]), trainref.ones([2, 1]))
    with pytest.raises(ValueError, match="the id 5 is out of range"):
        WAYS_OUT[way](spoilt, tmp_path)
    assert not list(tmp_path.iterdir())
    with contextlib.suppress(ValueError):  # a transfer leaves the error for the next read too
        trainref.device.synchronize()


def test_an_index_on_the_host_raises_at_once(gpu):
    with pytest.raises(IndexError, match="index 2 is out of bounds"):
        trainref.ones([2])[[0, 2]]


def test_a_loop_that_reads_nothing_stops_at_a_later_step(counters):
    table = nn.Embedding(2, 2)
    optimizer = SGD(parameters=table.parameters())
    table(to_tensor([5])).sum().backward()
    counters.catch_up()
    with pytest.raises(ValueError, match="the id 5") as raised:
        optimizer.step()
    assert "after the call had returned" in raised.value.__notes__[0]


def spoilt_in_its_third_step(out):
    trainer = make_trainer(out, 4)
    bad_batch = [to_tensor(np.full((8, 5), 7)), to_tensor(IDS[:8, 0] % 3)]
    core = trainer.updater.update_core
    trainer.updater.update_core = lambda batch: core(
        bad_batch if trainer.updater.state.iteration == 2 else batch
    )
    return trainer


@pytest.mark.parametrize("options", [{}, {"background": True}, {"snapshot_on_error": True}, None])
def test_a_spoilt_step_is_never_saved(gpu, tmp_path, options):
    trainer = spoilt_in_its_third_step(tmp_path)
    if options is not None:
        every = 100 if "snapshot_on_error" in options else 1
        trainer.extend(Snapshot(**options), trigger=(every, "iteration"))
    with pytest.raises(ValueError, match="the id 7 is out of range"):
        trainer.run()
    assert saved(tmp_path) in ([[1, 2]] if options in ({}, {"background": True}) else [[], [2]])
    assert trainref.ones([1]).item() == 1


def test_an_error_that_a_background_save_finds_first_is_raised_once(gpu, tmp_path):
    trainer, snapshot = spoilt_in_its_third_step(tmp_path), Snapshot(background=True)
    trainer.extend(snapshot, trigger=(1, "iteration"))
    trainer.extend(lambda _: snapshot.best_path, priority=-200)  # waits for the save
    with pytest.raises(ValueError, match="the id 7 is out of range"):
        trainer.run()
    assert saved(tmp_path) == [1, 2]
    assert trainref.ones([1]).item() == 1


def test_an_error_that_another_hides_still_guards_the_weights(counters, tmp_path):
    trainer = spoilt_in_its_third_step(tmp_path)
    trainer.extend(Snapshot(background=True), trigger=(3, "iteration"))
    trainer.extend(lambda _: 1 / 0, trigger=(3, "iteration"), priority=-200)
    with pytest.raises(ZeroDivisionError):
        trainer.run()
    with pytest.raises(ValueError, match="the id 7 is out of range"):
        trainref.save(trainer.updater.state_dict(), tmp_path / "rescued.pdz")
    with contextlib.suppress(ValueError):  # a transfer leaves the error for the next read too
        trainref.device.synchronize()
