"""The GPU computes what the CPU does, repeats itself bit for bit, and exchanges snapshots with it."""

import copy
import json
import pickle

import numpy as np
import pytest

import trainref
import trainref.nn.functional as F
from reference.core import test_gradients
from reference.core.test_gradients import CASES, inputs_of
from reference.cuda.job import assert_near, make_trainer, weights
from trainref import nn, to_tensor
from trainref.optimizer import Adam
from trainref.training import JsonLog, Snapshot

GPU, CPU = trainref.CUDAPlace(0), trainref.CPUPlace()


def on_each_device(function):
    results = []
    for device in ("gpu", "cpu"):
        trainref.set_device(device)
        results.append(function(device))
    return results


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5), ("float16", 4e-3)])
@pytest.mark.parametrize(("name", "function", "shapes"), CASES)
def test_operator_and_gradients(gpu, monkeypatch, name, function, shapes, dtype, tolerance):
    def compute(device):
        for constant in ("IDS", "MASK"):
            monkeypatch.setattr(
                test_gradients, constant, to_tensor(getattr(test_gradients, constant), place=device)
            )
        inputs = inputs_of(shapes, dtype)
        out = function(*inputs)
        out.backward()
        results = [out, *(x.grad for x in inputs)]
        assert {result.place for result in results} == {GPU if device == "gpu" else CPU}
        return {position: result.numpy() for position, result in enumerate(results)}

    assert_near(*on_each_device(compute), tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_floor_division_and_remainder(gpu, dtype):
    values = [1, -1, 3, -7, 10**9] + (
        [] if dtype == "int32" else [0, 0.1, -0.1, 2.5, np.inf, -np.inf, np.nan]
    )

    def divide(_):
        x = to_tensor(values, dtype)
        return [result.numpy() for y in (x[:, None], 3) for result in (x // y, x % y, y // x, y % x)]

    for found, expected in zip(*on_each_device(divide), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-7, strict=True)


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ([2, 0, -1, 2], (4, 4)),
        ([[1, 1], [0, 1]], (2, 1, 4)),
        ((slice(1, None), [3, 3, 0]), (1, 2, 3)),
        (([0, 1, 0], [2, 2, 2]), (3,)),
        (([True, False, False], [1, 1]), (2,)),
        ([], (4,)),
    ],
)
def test_of_a_repeated_index_the_last_value_wins(gpu, key, shape):
    expected, values = np.zeros((3, 4)), np.arange(1.0, np.prod(shape) + 1).reshape(shape)
    x = to_tensor(expected)
    x[key] = to_tensor(values)
    expected[key] = values
    assert x.tolist() == expected.tolist()


def test_random_draws(gpu):
    def draw(_):
        trainref.seed(11)
        exact = [
            trainref.rand([3, 5]),
            trainref.randint(-(2**63), 2**63 - 1, [9]),
            F.dropout(trainref.ones([99])),
        ]
        return [each.numpy().tobytes() for each in exact], trainref.randn([99], "float64").numpy()

    (bits, normal), (cpu_bits, cpu_normal) = on_each_device(draw)
    assert bits == cpu_bits
    np.testing.assert_allclose(normal, cpu_normal, atol=1e-14)


def test_adam_gives_the_same_bits(gpu):
    def train(_):
        random = np.random.default_rng(0)
        arrays = [random.normal(size=(5, 3)).astype(dtype) for dtype in ("f4", "f8", "f2", "f4")]
        parameters = [*map(nn.Parameter, arrays), to_tensor(arrays[0]).T.detach()]
        parameters[-1].stop_gradient = False
        optimizer = Adam(0.1, parameters=parameters, weight_decay=0.1)
        for step in range(4):
            for parameter in parameters[step % 2 :]:
                parameter.grad = to_tensor(random.normal(size=parameter.shape[::-1]), parameter.dtype).T
            optimizer.step()
            optimizer.clear_grad()
        assert not np.array_equal(parameters[-1].numpy(), arrays[0].T)
        return [parameter.numpy().tobytes() for parameter in parameters]

    found, expected = on_each_device(train)
    assert found == expected


def run(out, steps, **options):
    trainer = make_trainer(out, steps, **options)
    trainer.extend(JsonLog(), trigger=(5, "iteration"))
    trainer.extend(Snapshot(background=True, keep_best="loss"), trigger=(2, "iteration"))
    trainer.run()
    losses = [json.loads(line)["loss"] for line in (out / "log.jsonl").read_text().splitlines()]
    return weights(trainer) | {"losses": np.array(losses)}


@pytest.mark.parametrize("accumulate", [None, 4])
def test_a_run_agrees_with_the_cpus(gpu, tmp_path, accumulate):
    assert_near(*on_each_device(lambda device: run(tmp_path / device, 10, accumulate=accumulate)), 1e-4)


def test_a_run_resumes_to_the_same_bits(gpu, tmp_path):
    run(tmp_path / "resumed", 4)
    assert_near(run(tmp_path / "resumed", 15, workers=2), run(tmp_path / "straight", 15), 0)


@pytest.mark.parametrize(("first", "second"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_a_snapshot_resumes_on_the_other_device(gpu, tmp_path, first, second):
    trainref.set_device(first)
    straight, saved = run(tmp_path / "straight", 10), run(tmp_path / "moved", 4)
    trainref.set_device(second)
    assert_near(run(tmp_path / "moved", 4), saved, 0)
    assert_near(run(tmp_path / "moved", 10), straight, 1e-4)


def test_gradients_flow_through_a_move(gpu):
    x = to_tensor([1.0, 2.0], place="cpu", stop_gradient=False)
    (x.cuda() * to_tensor([3.0, 4.0])).cpu().square().sum().backward()
    assert (x.grad.place, x.grad.tolist()) == (CPU, [18, 64])


def test_a_moved_layer_keeps_its_ties_and_its_optimizer(gpu):
    def train(move):
        trainref.set_device("cpu")
        trainref.seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
        optimizer = Adam(0.1, parameters=model.parameters())
        for step in range(4):
            model(np.ones((1, 2), "f4")).sum().backward()
            if step == 1:
                model.to(move)
            optimizer.step()
        assert model[1].weight is model[0].weight
        return model[0].weight

    moved, unmoved = train("gpu"), train("cpu")
    assert moved.place == GPU
    np.testing.assert_allclose(moved, unmoved, rtol=1e-5)


def test_arrays_and_numbers_follow_the_tensor_and_tensors_do_not(gpu):
    for x in (to_tensor([1, 2], place="cpu"), to_tensor([1, 2])):
        results = [
            x + np.ones(2),
            3 / x,
            x[[1]],
            trainref.where(x > 1, 1, 0),
            trainref.zeros_like(x),
            copy.deepcopy(x),
        ]
        assert {result.place for result in results} == {x.place}
    with pytest.raises(ValueError, match=r"'add' are on gpu:0 and on cpu; move one with cpu\(\) or cuda\(\)"):
        x + x.cpu()


def test_cupy_arrays_and_pickles_become_tensors(gpu):
    array = gpu.arange(3, dtype="float64")
    x = to_tensor(array)
    array[...] = 9
    assert (x.dtype, x.place, pickle.loads(pickle.dumps(x)).tolist()) == (np.float64, GPU, [0, 1, 2])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_sign_of_zero_survives(gpu, dtype):
    for x in (trainref.full([2], -0.0, dtype), trainref.ones([2], dtype).fill_(-0.0), to_tensor(-0.0, dtype)):
        assert np.signbit(x.numpy().astype("f8")).all()
