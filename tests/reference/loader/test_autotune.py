import json
import os
import sys
import time
import warnings
from itertools import cycle

import pytest

import trainref
from reference.loader.datasets import Calling, epoch, flat, holdings, noisy, pids
from trainref import autotune
from trainref.io import DataLoader, DistributedBatchSampler
from trainref.io.tuner import WorkerTuner

ON = {"dataloader": {"enable": True}}


def waiting(length):
    return Calling(length, lambda index: time.sleep(0.005) or index)


def warnings_from(config):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")  # which shows equal warnings once
        autotune.set_config(config)
    assert all(warning.category is UserWarning and warning.filename == __file__ for warning in caught)
    return [str(warning.message) for warning in caught]


def test_a_waiting_dataset_leaves_0_workers_in_its_first_epoch():
    autotune.set_config(ON)
    loader = DataLoader(waiting(200), batch_size=2)
    assert loader.num_workers == 0
    assert flat(loader) == list(range(200))
    assert loader.num_workers > 0


def test_enable_alone_turns_it_off():
    autotune.set_config(None)
    autotune.set_config({"dataloader": {"enable": False}})
    loader = DataLoader(waiting(20))
    assert {loader.num_workers for _ in loader} == {0}


def test_tuning_steps_bounds_the_tuning():
    autotune.set_config({"dataloader": {"enable": True, "tuning_steps": 4}})
    loader = DataLoader(waiting(30))
    assert len(set([loader.num_workers for _ in loader][3:])) == 1


@pytest.mark.parametrize("persistent", [False, True])
def test_no_choice_changes_a_batch_or_reads_a_sample_twice(monkeypatch, tmp_path, persistent):
    log = os.open(tmp_path / "reads", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    dataset = Calling(120, lambda index: os.write(log, b".") and noisy(120)[index])

    def two_epochs():
        trainref.seed(0)
        sampler = DistributedBatchSampler(dataset, 2, num_replicas=2, rank=1, shuffle=True)
        loader = DataLoader(dataset, batch_sampler=sampler, persistent_workers=persistent)
        return epoch(loader) + epoch(loader)

    before = holdings()
    untuned = two_epochs()
    erratic = cycle([3, 1, 0, 0, 0, 0, 0, 0, 0, 0, 2, 0, 4, 4, 1, 2, 2])
    monkeypatch.setattr(WorkerTuner, "record", lambda tuner, _: setattr(tuner, "workers", next(erratic)))
    autotune.set_config(ON)
    assert two_epochs() == untuned
    assert holdings() == before
    os.close(log)
    assert (tmp_path / "reads").stat().st_size == 4 * 60


def test_going_down_to_0_ends_the_workers(monkeypatch):
    monkeypatch.setattr(WorkerTuner, "record", lambda tuner, _: setattr(tuner, "workers", 0))
    autotune.set_config(ON)
    before = holdings()
    batches = iter(DataLoader(pids(20), num_workers=2))
    readers = flat(next(batches) for _ in range(10))
    assert readers[0] != readers[-1] == os.getpid()
    assert holdings() == before


@pytest.mark.parametrize("platform", ["darwin", "win32"])
@pytest.mark.parametrize(("tune", "workers"), [(False, 2), (True, 2), (True, 0)])
def test_macos_and_windows_get_no_workers(monkeypatch, platform, tune, workers):
    autotune.set_config({"dataloader": {"enable": tune}})
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="macOS and Windows"):
        patch.setattr(sys, "platform", platform)
        loader = DataLoader(waiting(12), num_workers=workers)
    assert {loader.num_workers for _ in loader} == {0}


def test_none_turns_all_on():
    assert warnings_from(None) == []
    assert all(autotune.setting(section, "enable") for section in ("kernel", "layout", "dataloader"))


@pytest.mark.parametrize("spell", [str, lambda path: path])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_does_what_its_dict_does(tmp_path, spell, encoding):
    config = {"kernel": {"tuning_range": [2, 5]}, "dataloader": {"enable": True, "tuning_steps": 7}}
    path = tmp_path / "tune.JSON"
    path.write_text(json.dumps(config, indent=2), encoding, newline="\r\n")
    assert warnings_from(spell(path)) == []
    for section, fields in config.items():
        assert {name: autotune.setting(section, name) for name in fields} == fields


def test_each_wrong_field_warns_once_and_its_neighbours_apply():
    assert len(warnings_from({"kernel": {"enable": 1, "tuning_range": True}})) == 2
    config = {"kernel": {"enable": 1}, "layout": {"enable": 1}, "dataloader": {"enable": True}}
    config["dataloader"]["tuning_steps"] = "9"
    assert len(warnings_from(config)) == 3
    assert autotune.setting("dataloader", "enable") is True
    assert autotune.setting("dataloader", "tuning_steps") == 500


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"dataloader": {"tuning_steps": True}}, "found True; it stays 500"),
        ({"dataloader": {"tuning_steps": 0}}, "found 0"),
        ({"kernel": {"tuning_range": (1, 5)}}, "found (1, 5)"),
        ({"kernel": {"tuning_range": [5, 1]}}, "found [5, 1]"),
        ({"kernel": {"tuning_range": [1]}}, "found [1]"),
        ({"kernel": True}, "must be a dict, found True"),
        ({"DataLoader": {}}, "did you mean 'dataloader'?"),
        ({"layout": {"enabled": True}}, "did you mean 'enable'?"),
        ({3: {}}, "expected one of kernel, layout, dataloader"),
    ],
)
def test_a_bad_entry_warns_and_changes_nothing(config, message):
    (warning,) = warnings_from(config)
    assert message in warning
    assert autotune._settings == {}


@pytest.mark.parametrize(
    "content", [None, b"", b'{"kernel": ', b"[1]", b"\xff{}", b'{"layout": 1, "layout": {}}']
)
def test_a_bad_file_is_named(tmp_path, content):
    path = tmp_path / "tune.json"
    if content is not None:
        path.write_bytes(content)
    (warning,) = warnings_from(path)
    assert str(path) in warning
    assert autotune._settings == {}


def test_another_type_of_config_is_refused():
    with pytest.raises(TypeError, match="found bool"):
        autotune.set_config(True)
