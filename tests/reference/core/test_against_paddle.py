"""Layers, optimizers and schedules give real Paddle's numbers."""

import importlib.util
import pickle
import subprocess
import sys

import numpy as np
import pytest

import trainref
from reference.core import scenarios

pytestmark = pytest.mark.paddle


@pytest.fixture(scope="module")
def paddle_results(tmp_path_factory):
    if importlib.util.find_spec("paddle") is None:
        pytest.skip("paddle is not installed")
    path = tmp_path_factory.mktemp("paddle") / "results.pickle"
    subprocess.run([sys.executable, scenarios.__file__, path], check=True, timeout=600)
    return pickle.loads(path.read_bytes())


def assert_same(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "U":
            assert found.tolist() == expected.tolist()
        else:
            # Paddle passes some constants through float32.
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", scenarios.CASES)
def test_gives_paddles_numbers(name, paddle_results):
    assert_same(scenarios.CASES[name](trainref), paddle_results[name])


def test_goes_on_from_paddles_optimizer_and_schedule(paddle_results):
    (weights, optimizer_state), final = paddle_results["interrupted"]
    model, optimizer, schedule = scenarios.resumable(trainref)
    model.set_state_dict(weights)
    optimizer.set_state_dict(optimizer_state)
    with pytest.warns(UserWarning, match="by their order alone"):  # these weights are arrays, with no names
        assert_same(scenarios.train(trainref, model, optimizer, 5, schedule), final)
