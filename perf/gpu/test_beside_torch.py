"""The reference beside PyTorch on one GPU. Each timed call ends by waiting for the GPU."""

import itertools

import numpy as np
import pytest
from mlp import problem, reference_steps, torch_model, torch_steps

import trainref
from trainref import nn
from trainref.training import Snapshot, StandardUpdater, Trainer

STEPS = 100
STATE_TENSORS, TENSOR_SHAPE = 16, (8192, 4096)


@pytest.fixture(autouse=True)
def _on_the_gpu():
    trainref.set_device("gpu")
    yield
    trainref.set_device("cpu")


def on_reference(hidden):
    return reference_steps(*problem(hidden)), trainref.device.synchronize


def on_torch(hidden):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip(f"torch {torch.__version__} has no CUDA")
    weights, inputs, labels = problem(hidden)
    return torch_steps(torch_model(weights).cuda(), inputs, labels), torch.cuda.synchronize


@pytest.mark.parametrize("side", [on_reference, on_torch], ids=["trainref", "torch"])
@pytest.mark.parametrize("hidden", [10, 1024])
def test_adam_steps(benchmark, side, hidden):
    benchmark.group = f"GPU: {STEPS} Adam steps, MLP 784-{hidden}-10, batch 64"
    steps, wait = side(hidden)
    assert steps(3).item() == pytest.approx(on_reference(hidden)[0](3).item(), rel=1e-3)
    benchmark.pedantic(lambda: (steps(STEPS), wait()), rounds=30, warmup_rounds=2)


SNAPSHOT_GROUP = "GPU: training blocked by a background snapshot of 2 GiB"


@pytest.fixture
def model():
    return nn.ParameterList([nn.Parameter(trainref.ones(TENSOR_SHAPE)) for _ in range(STATE_TENSORS)])


def wait_for_computing():
    """Not for the side stream, which is what training does not wait for."""
    trainref.device.import_cupy().cuda.get_current_stream().synchronize()


def test_device_copy(benchmark, model):
    benchmark.group = SNAPSHOT_GROUP

    def copy():
        copies = [parameter.array.copy() for parameter in model.parameters()]
        wait_for_computing()
        return copies

    assert len(benchmark.pedantic(copy, rounds=9, warmup_rounds=2)) == STATE_TENSORS


def test_background_snapshot(benchmark, model, tmp_path):
    benchmark.group = SNAPSHOT_GROUP
    updater = StandardUpdater(model, trainref.optimizer.SGD(parameters=model.parameters()), itertools.count())
    updater.update_core = lambda batch: None
    snapshot = Snapshot(max_size=1, background=True)

    def save(trainer):
        snapshot(trainer)
        wait_for_computing()

    def finish_the_last_save():
        assert snapshot.best_path is None

    def measure(trainer):
        benchmark.pedantic(lambda: save(trainer), setup=finish_the_last_save, rounds=9, warmup_rounds=1)

    trainer = Trainer(updater, (1, "iteration"), tmp_path)
    trainer.extend(snapshot, trigger=lambda _: False)
    trainer.extend(measure)
    trainer.run()
    assert (tmp_path / "checkpoints/snapshot_iter_1.pdz").stat().st_size > STATE_TENSORS * 4 * np.prod(
        TENSOR_SHAPE
    )
