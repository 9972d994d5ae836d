"""Each test here runs on the stand-in and, with `--device cuda`, on real CuPy. All need CuPy installed."""

import gc
from importlib.util import find_spec
from pathlib import Path

import pytest

import trainref
from reference.cuda.switching import use_as_gpu
from trainref.device import cuda

collect_ignore_glob = [] if find_spec("cupy") else ["*.py"]
REAL = pytest.param("real", marks=pytest.mark.gpu)
# The others take minutes, or need NVRTC.
SAMPLE = {"async_errors", "launcher", "shim", "standin_arrays", "standin_streams", "starting", "syncs"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.cupy)
            if item.path.stem.removeprefix("test_") in SAMPLE:
                item.add_marker(pytest.mark.sample)


def _array_module(kind):
    if kind == "real":
        yield cuda.import_cupy()
        return
    import standin

    module = standin.new_cupy(reverse_threads=kind == "stand-in-reversed")
    yield module
    gc.collect()
    assert not standin.gpu_of(module).mistakes


@pytest.fixture(params=["stand-in", "stand-in-reversed", REAL])
def cupy(request):
    yield from _array_module(request.param)


@pytest.fixture(params=["stand-in", REAL])
def gpu(request, monkeypatch):
    """Makes the GPU trainref's current device, and gives its array module."""
    for module in _array_module(request.param):
        use_as_gpu(module, monkeypatch)
        yield module
        trainref.device.synchronize()  # before this GPU's buffers go


@pytest.fixture
def counters(monkeypatch):
    """Makes a new stand-in trainref's current device, and gives its counters."""
    import standin

    for module in _array_module("stand-in"):
        use_as_gpu(module, monkeypatch)
        yield standin.gpu_of(module)
        trainref.device.synchronize()
