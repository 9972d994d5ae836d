"""A GPU that cannot be used is refused with the cause and the cure. The CPU never takes its place."""

import numpy as np
import pytest

import standin
import trainref
from reference.cuda.switching import pretend_cupy_is
from trainref.device import DeviceUnavailable
from trainref.io import DataLoader, TensorDataset


def refusal():
    with pytest.raises(DeviceUnavailable) as raised:
        trainref.set_device("gpu")
    assert trainref.get_device() == "cpu"
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_without_cupy(monkeypatch):
    pretend_cupy_is(None, monkeypatch)
    assert 'CuPy is not installed. In a clone of trainconform, run: pip install ".[cuda12]"' in refusal()


def test_real_cupy_without_a_driver(monkeypatch):
    real = standin.real.cupy
    if real.is_available():
        pytest.skip("this machine has a GPU")
    pretend_cupy_is(real, monkeypatch)
    assert "nvidia-smi" in refusal()


def test_without_a_toolkit_library(monkeypatch):
    def missing(*arguments):
        raise ImportError("libcublas.so.12: cannot open\nshared object file")

    module = standin.new_cupy()
    pretend_cupy_is(module, monkeypatch)
    monkeypatch.setattr(module.ndarray, "__matmul__", missing)
    assert "cannot compute on it: libcublas.so.12: cannot open shared object file" in refusal()


def test_a_gpu_that_is_not_there(monkeypatch):
    pretend_cupy_is(standin.new_cupy(), monkeypatch)
    with pytest.raises(DeviceUnavailable, match="there is no gpu:1; CUDA sees 1"):
        trainref.set_device("gpu:1")


def test_names_and_a_second_gpu(gpu):
    for name in ("gpu", "GPU:0", "cuda", trainref.CUDAPlace(0)):
        assert trainref.set_device(name) == trainref.CUDAPlace(0)
    with pytest.raises(DeviceUnavailable, match="this process uses gpu:0"):
        trainref.set_device("gpu:1")
    assert trainref.get_device() == "gpu:0"


def test_importing_cupy_starts_nothing(monkeypatch):
    pretend_cupy_is(standin.new_cupy(), monkeypatch)
    module = trainref.device.import_cupy()
    trainref.ones([2]).pin_memory()
    trainref.device.synchronize()
    assert not standin.is_started(module)


def test_workers_read_tensors_that_came_from_the_gpu(gpu):
    columns = [trainref.arange(4), trainref.arange(4).pin_memory()]
    batches = list(DataLoader(TensorDataset(columns), batch_size=4, num_workers=2))
    assert [(column.place, column.tolist()) for column in batches[0]] == [
        (columns[0].place, [0, 1, 2, 3])
    ] * 2


def test_a_worker_that_reaches_for_the_gpu_is_told_why_not(gpu):
    with pytest.raises(DeviceUnavailable, match=r"DataLoader worker.*on the host \(tensor.cpu\(\)\)"):
        list(DataLoader(trainref.ones([4, 2]), num_workers=1))


def test_async_write_needs_pinned_rows(gpu):
    source, pinned = trainref.ones([2, 2]), trainref.zeros([2, 2]).pin_memory()
    assert pinned.place == pinned[1:].place == trainref.CUDAPinnedPlace()
    assert (pinned + 1).place == trainref.CPUPlace()
    for target in (source, source.cpu(), pinned.T):
        with pytest.raises(ValueError, match=r"contiguous tensor from pin_memory\(\)"):
            trainref.async_write(source, target, [0], [2])
    np.testing.assert_array_equal(pinned, 0)
