import os
import subprocess
import sys
from functools import partial

import numpy as np
import paddle
import pytest
import safetensors.numpy
import torch
from racing import Seconds, Side

import trainref


@pytest.fixture(scope="module")
def arrays():
    random = np.random.default_rng(0)
    return {f"layer{index}": random.random((1024, 1024), np.float32) for index in range(128)}


def write_plainly(arrays, path):
    with path.open("wb", buffering=0) as file:
        for array in arrays.values():
            for block in np.split(array, 8):  # faster than whole arrays
                file.write(block)


def savers(arrays):
    def converted(convert):
        return {name: convert(array) for name, array in arrays.items()}

    paddles = converted(paddle.to_tensor)
    return {
        "plain": partial(write_plainly, arrays),
        "torch": partial(torch.save, converted(torch.from_numpy)),
        "Paddle": lambda path: paddle.save(paddles, str(path)),
        "safetensors": partial(safetensors.numpy.save_file, arrays),
        "trainref": partial(trainref.save, converted(trainref.Tensor)),
    }


def test_save(race, arrays, tmp_path):
    def synced(save, path):
        def run():
            save(path)
            with path.open("rb") as file:
                os.fsync(file.fileno())

        def clear():
            assert not path.exists() or path.stat().st_size >= 512 << 20
            path.unlink(missing_ok=True)
            os.sync()

        return Side(run, clear)

    sides = {name: synced(save, tmp_path / "file") for name, save in savers(arrays).items()}
    ours, floor = sides.pop("trainref"), {"plain write and fsync": sides.pop("plain")}
    race("Synced save of 512 MiB", ours, floor, sides, target=1 / 1.15)
    (tmp_path / "file").unlink()


@pytest.fixture(scope="module")
def saved(arrays, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name, save in savers(arrays).items():
        save(folder / name)
    os.sync()
    yield folder
    for path in folder.iterdir():
        path.unlink()


def loading(module, path, expected):
    """In a new process, as at a restart: an old one would be handed memory that its allocator has kept."""
    code = f"""
import sys, time, numpy, {module}
def plainly(path):
    with open(path, "rb", buffering=0) as file:
        arrays = [numpy.empty((1024, 1024), "f4") for _ in range(128)]
        return {{f"layer{{index}}": each for index, each in enumerate(arrays) if file.readinto(each)}}
load = {"plainly" if module == "numpy" else f"{module}.load"}
with open(sys.argv[1], "rb", buffering=0) as file:
    while file.read(1 << 20):
        pass
numpy.ones(1 << 30, "u1")  # a virtual machine must first get free pages back from its host
started = time.perf_counter()
state = load(sys.argv[1])
print(time.perf_counter() - started, float(state["layer127"][-1, -1]))
"""

    def run():
        seconds, last = map(float, subprocess.check_output([sys.executable, "-c", code, path]).split())
        assert last == expected
        return Seconds(seconds)

    return run


@pytest.mark.parametrize(("peer", "file", "target"), [("torch", "torch", 1.5), ("paddle", "Paddle", 1)])
def test_load(race, arrays, saved, peer, file, target):
    side = partial(loading, expected=float(arrays["layer127"][-1, -1]))
    peers, floor = (
        {f"{peer}.load": side(peer, saved / file)},
        {"plain readinto": side("numpy", saved / "plain")},
    )
    race("Verified load of it", side("trainref", saved / "trainref"), peers, floor, target=target, rounds=7)


def test_background_save(bench):
    bench("Blocked by a background save", "background.blocked", target=1 / 1.3)
