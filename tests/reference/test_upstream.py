"""What four tests of Paddle and Parakeet check, asked of trainref."""

import itertools
import json
import queue
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainref
from trainref import autotune, nn
from trainref.io import DataLoader, DistributedBatchSampler, TensorDataset
from trainref.optimizer import Adam
from trainref.static import FetchHandler, FetchHandlerMonitor, Program, Scope
from trainref.training import Snapshot, StandardUpdater, Trainer

UPSTREAM = Path(__file__).parents[3] / "shared" / "upstream"

# A conftest.py that gives trainref the module names which the original files import.
PADDLE_NAMES = """
import contextlib, sys
from types import SimpleNamespace as Module
import trainref
from trainref import static, training

core = Module(CPUPlace=trainref.CPUPlace, Scope=static.Scope, VarDesc=Module(VarType=Module(FP32="float32")))
dygraph = Module(guard=contextlib.nullcontext)
base = Module(core=core, executor=static, trainer_factory=static, dygraph=dygraph)
paddle = Module(**{name: getattr(trainref, name) for name in trainref.__all__})
paddle.base, paddle.incubate = base, Module(autotune=trainref.autotune)
sys.modules.update({
    "paddle": paddle,
    "paddle.base": base,
    "paddle.base.framework": static,
    "paddle.io": trainref.io,
    "paddle.nn": trainref.nn,
    "paddle.optimizer": trainref.optimizer,
    "parakeet.training.extensions.snapshot": training,
    "parakeet.training.trainer": training,
    "parakeet.training.updater": training,
    "op_test": Module(get_device_place=trainref.CPUPlace),
})
"""


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.setattr(autotune, "_settings", {})
    return TensorDataset([np.arange(10)])


def read_all(loader):
    return [value for [batch] in loader for value in batch.tolist()]


def test_a_thousand_steps_leave_the_five_newest_snapshots(tmp_path):
    model = nn.Linear(3, 4)
    updater = StandardUpdater(model, Adam(parameters=model.parameters()), dataloader=itertools.count())
    updater.update_core = lambda batch: None
    trainer = Trainer(updater, stop_trigger=(1000, "iteration"), out=tmp_path / "out")
    trainer.extend(Snapshot(max_size=5), name="snapshot", trigger=(10, "iteration"), priority=0)
    trainer.run()
    names = {path.name for path in (trainer.out / "checkpoints").glob("*.pdz")}
    assert names == {f"snapshot_iter_{step}.pdz" for step in (960, 970, 980, 990, 1000)}


@pytest.mark.parametrize("method", ["set_dict", "load_dict"])
def test_a_wrapper_shares_the_inner_state_and_loads_arrays(method):
    trainref.distributed.init_parallel_env()
    inner = nn.Sequential(nn.Linear(784, 10), nn.Linear(10, 10))
    wrapper = trainref.DataParallel(inner)
    arrays = {key: tensor.numpy() for key, tensor in inner.state_dict().items()}
    assert list(wrapper.state_dict()) == list(arrays)

    for key, tensor in wrapper.state_dict().items():
        tensor.value().get_tensor().set(np.zeros_like(arrays[key]), trainref.CPUPlace())
    assert not any(parameter.numpy().any() for parameter in inner.parameters())

    getattr(wrapper, method)(arrays)
    for key, tensor in inner.state_dict().items():
        np.testing.assert_array_equal(tensor.numpy(), arrays[key])


def test_a_monitor_fetches_what_is_set_and_none_for_the_rest():
    table = np.random.default_rng(0).random((3, 10), "float32")
    scope, block, calls = Scope(), Program().current_block(), queue.Queue()
    scope.var("table").get_tensor().set(table, trainref.CPUPlace())
    variables = {name: block.create_var(name=name, type="float32") for name in ("table", "unset")}
    handler = FetchHandler(var_dict={**variables, "nothing": None}, period_secs=0.01)
    handler.handler = calls.put
    with pytest.warns(UserWarning), FetchHandlerMonitor(scope, handler):
        values = calls.get(timeout=60)
    np.testing.assert_array_equal(values.pop("table"), table)
    assert values == {"unset": None, "nothing": None}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_tuned_loader_reads_every_row_with_either_sampler(rows):
    autotune.set_config(config={"dataloader": {"enable": True, "tuning_steps": 1}})
    sampler = DistributedBatchSampler(rows, batch_size=1)
    assert read_all(DataLoader(rows, batch_size=1, num_workers=0)) == list(range(10))
    assert read_all(DataLoader(rows, batch_sampler=sampler, num_workers=2)) == list(range(10))


def test_a_config_file_turns_tuning_off_and_warns_of_each_wrong_type(rows, tmp_path):
    path = tmp_path / "autotune.json"
    wrong_types = {"enable": 1, "tuning_range": True}
    path.write_text(json.dumps({"dataloader": {"enable": False, "tuning_steps": 1}, "kernel": wrong_types}))
    with pytest.warns(UserWarning) as caught:
        autotune.set_config(str(path))
    assert len(caught) == 2
    assert DataLoader(rows, batch_size=1, num_workers=2).num_workers == (2 if sys.platform == "linux" else 0)


@pytest.mark.slow
@pytest.mark.skipif(not UPSTREAM.is_dir(), reason="the original tests are not beside this checkout")
def test_the_original_files_pass(tmp_path):
    for name in ("snapshot", "data_parallel_state_dict", "fetch_handler", "dataloader_autotune"):
        shutil.copyfile(UPSTREAM / f"{name}.txt", tmp_path / f"test_{name}.py")
    (tmp_path / "conftest.py").write_text(PADDLE_NAMES)
    (tmp_path / "pytest.ini").touch()
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "7 passed" in result.stdout
    assert "skipped" not in result.stdout
