"""Copies are right because of their waits: with any one wait removed, one of these scenarios fails."""

import ast
import gc
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import standin
import trainref
from reference.cuda.switching import use_as_gpu
from trainref import to_tensor
from trainref.device import cuda, current_device
from trainref.device.transfer import start_host_copy


def batches_keep_their_values():
    device = current_device()
    sizes = [3, 3, 3, 3, 3, 3, 5000, 3, 0, 70000, 3, 3]
    hosts = [[np.full(size, number, ">f4"), np.array(number)] for number, size in enumerate(sizes)]
    doubled = [[array * 2 for array in device.upload_batch(batch)] for batch in hosts]
    for batch, arrays in zip(hosts, doubled, strict=True):
        for host, array in zip(batch, arrays, strict=True):
            np.testing.assert_array_equal(array.get(), host * 2)


def batches_wait_for_a_gpu_that_is_far_behind():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules[f"{cuda.__name__}.uploads"], "_BYTES_AHEAD", 0)
        if hasattr(current_device().xp, "_gpu"):  # only the stand-in can be held back
            patch.setattr(current_device().xp.cuda.Event, "done", property(lambda event: False))
        batches_keep_their_values()


def an_interrupted_batch_spoils_no_later_one():
    class Interrupted(np.ndarray):
        reads = 0

        @property
        def shape(self):
            self.reads += 1
            if self.reads > 1:
                raise KeyboardInterrupt
            return super().shape

    with pytest.raises(KeyboardInterrupt):
        current_device().upload_batch([np.ones(3).view(Interrupted)])
    batches_keep_their_values()


def an_uploaded_array_may_change_at_once():
    for size in (3, 2**23 + 1):
        pinned = to_tensor(np.ones(size), place="gpu_pinned").array
        array = current_device().upload(pinned)
        pinned[...] = 0
        assert array.get().all()


def held_values_are_those_of_their_moment():
    tensors = [trainref.arange(2**21 + 5) * 2, trainref.ones([2, 3]).T, trainref.ones([0]), trainref.ones([])]
    expected = [tensor.numpy() + 1 for tensor in tensors]
    tensors = [tensor + 1 for tensor in tensors]
    on_host = start_host_copy([tensor.array for tensor in tensors])
    for tensor in tensors:
        tensor.zero_()
    with ThreadPoolExecutor(1) as thread:
        for found, values in zip(thread.submit(on_host).result(), expected, strict=True):
            np.testing.assert_array_equal(found, values, strict=True)


def rows_arrive_by_the_wait():
    for wait in (lambda transfer: transfer.wait(), lambda _: trainref.device.synchronize()):
        target = trainref.zeros([5, 1]).pin_memory()
        source = trainref.arange(3.0).reshape([3, 1]) + 1
        transfer = trainref.async_write(source, target, [3, 0], [2, 1])
        source.zero_()
        wait(transfer)
        assert target.flatten().tolist() == [3, 0, 0, 1, 2]


def forgotten_transfers_keep_their_memory():
    targets = [trainref.zeros([2]).pin_memory() for _ in range(3)]
    while targets:
        trainref.async_write(trainref.ones([2]), targets.pop(), [0], [2])
    trainref.device.synchronize()


def a_second_bad_index_is_not_taken_for_a_new_error():
    x = trainref.ones([2])
    x[to_tensor([5])]
    seen = current_device().xp.cuda.Event()
    seen.record()
    with pytest.raises(IndexError, match="index 5"):
        x[to_tensor([6])]
        seen.synchronize()
        current_device().raise_async_error()
    gc.collect()
    assert x.tolist() == [1, 1]


def timed_work_is_read_once_it_is_done():
    with current_device().timed() as seconds:
        trainref.ones([2])
    while seconds() is None:
        pass
    assert seconds() >= 0


SCENARIOS = [
    batches_keep_their_values,
    batches_wait_for_a_gpu_that_is_far_behind,
    an_interrupted_batch_spoils_no_later_one,
    an_uploaded_array_may_change_at_once,
    held_values_are_those_of_their_moment,
    rows_arrive_by_the_wait,
    forgotten_transfers_keep_their_memory,
    a_second_bad_index_is_not_taken_for_a_new_error,
    timed_work_is_read_once_it_is_done,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(gpu, scenario):
    scenario()


def is_wait(node):
    if isinstance(node, ast.keyword):
        return node.arg == "blocking" and node.value.value
    if isinstance(node, ast.Call):
        return getattr(node.func, "attr", "") in ("wait_event", "synchronize")
    return isinstance(node, ast.Attribute) and node.attr == "done"


class WithoutWait(ast.NodeTransformer):
    def __init__(self, line):
        self.line = line

    def visit(self, node):
        if not (is_wait(node) and node.lineno == self.line):
            return self.generic_visit(node)
        if isinstance(node, ast.keyword):
            return ast.keyword("blocking", ast.Constant(False))
        return ast.Constant(True)


WAITS = [
    pytest.param(path, node.lineno, id=f"{path.name}:{node.lineno}")
    for path in sorted(Path(cuda.__file__).parent.glob("*.py"))
    for node in ast.walk(ast.parse(path.read_text()))
    if is_wait(node)
]


def install_without_wait(path, line, monkeypatch):
    tree = ast.fix_missing_locations(WithoutWait(line).visit(ast.parse(path.read_text())))
    for name, source in [(path.stem, tree), ("device", path.with_name("device.py").read_text())]:
        module = types.ModuleType(f"{cuda.__name__}.{name}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(source, name, "exec"), vars(module))
        if name == "device":
            return


def failed_scenarios(monkeypatch):
    for scenario in SCENARIOS:
        module = standin.new_cupy()
        use_as_gpu(module, monkeypatch)
        try:
            scenario()
            gc.collect()
            assert not standin.gpu_of(module).mistakes
        except (AssertionError, module.cuda.runtime.CUDARuntimeError):
            yield scenario.__name__


@pytest.mark.parametrize(("path", "line"), WAITS)
def test_a_removed_wait_is_caught(monkeypatch, path, line):
    install_without_wait(path, line, monkeypatch)
    assert next(failed_scenarios(monkeypatch), None)


def test_rebuilding_the_modules_breaks_nothing_by_itself(monkeypatch):
    install_without_wait(WAITS[-1].values[0], 0, monkeypatch)
    assert not list(failed_scenarios(monkeypatch))
