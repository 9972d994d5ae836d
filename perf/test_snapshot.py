import os

import numpy as np
import pytest


@pytest.fixture
def state(framework):
    random = np.random.default_rng(0)
    return {
        f"layer{index}": framework.to_tensor(random.random((1024, 1024), np.float32)) for index in range(32)
    }


def test_synced_save(benchmark, framework, state, tmp_path):
    benchmark.group = "Save 128 MiB and sync"
    path = tmp_path / "snapshot.pdz"

    def save():
        framework.save(state, str(path))
        with path.open("rb") as file:
            os.fsync(file.fileno())

    benchmark.pedantic(save, setup=lambda: path.unlink(missing_ok=True), rounds=9)
    assert path.stat().st_size > 128 << 20


def test_load(benchmark, framework, state, tmp_path):
    benchmark.group = "Load 128 MiB, cached"
    path = str(tmp_path / "snapshot.pdz")
    framework.save(state, path)
    loaded = benchmark.pedantic(framework.load, [path], rounds=9)
    np.testing.assert_array_equal(loaded["layer31"].numpy(), state["layer31"].numpy())
