"""`save` and `load` with URLs."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trainref
from reference.distributed.launching import environment
from trainconform.stores import Failure, Inject
from trainconform.stores.environment import ACCESS_KEY, SECRET_KEY
from trainref.io import DataLoader, Dataset
from trainref.serialization import DamagedFileError, safetensors_file
from trainref.storage import bucket, download, locate, upload
from trainref.storage import s3 as s3_module

pytestmark = pytest.mark.s3

SMALL = {"weight": np.arange(100_000, dtype="f4")}
LARGE = {"weight": np.arange(1_500_000, dtype="f4"), "odd": np.arange(7, dtype="u1")}  # two parts


def holds(path, state):
    found = trainref.load(path, return_numpy=True)
    return found.keys() == state.keys() and all(np.array_equal(found[key], state[key]) for key in state)


@pytest.mark.parametrize("name", ["a b%20é#+.pdz", "deep/er.safetensors"])
@pytest.mark.parametrize("state", [{}, SMALL, LARGE], ids=["empty", "small", "large"])
def test_an_object_has_the_bytes_of_a_file(url, run, tmp_path, name, state):
    trainref.save(state, f"{url}/{name}")
    trainref.save(state, tmp_path / name)
    assert (run / name).read_bytes() == (tmp_path / name).read_bytes()
    assert holds(f"{url}/{name}", state)


def test_a_saved_program_goes_there_too(url):
    layer, x = trainref.nn.Linear(2, 3), trainref.ones([1, 2])
    trainref.jit.save(layer, f"{url}/model", [x])
    assert np.array_equal(trainref.jit.load(f"{url}/model")(x).numpy(), layer(x).numpy())


def test_any_series_of_reads_gives_the_objects_bytes(url, s3, monkeypatch):
    for name, size in {"_SMALL_BYTES": 40, "_RANGE_BYTES": 150, "_AHEAD_BYTES": 400}.items():
        monkeypatch.setattr(download, name, size)
    s3.put("x", content := np.random.default_rng(0).bytes(1000))

    @settings(
        derandomize=True,
        max_examples=15,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.tuples(st.none() | st.integers(0, 1100), st.integers(0, 500)), max_size=6))
    def check(reads):
        with download.Download(locate(f"{url}/x")) as file:
            for offset, count in reads:
                start = file.tell() if offset is None else file.seek(offset)
                assert file.read(count) == content[start : start + count]

    check()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"\x80G", b"\x80H")]
)
def test_damage_is_found(url, run, s3, damage):
    trainref.save(SMALL, f"{url}/x")
    s3.put("x", damage((run / "x").read_bytes()))
    with pytest.raises(DamagedFileError, match=f"cannot load {url}/x"):
        trainref.load(f"{url}/x")


def test_an_object_that_is_replaced_during_a_load_is_not_called_damaged(url):
    trainref.save(SMALL, f"{url}/x")
    with download.Download(locate(f"{url}/x")) as file:
        trainref.save({"weight": -SMALL["weight"]}, f"{url}/x")
        with pytest.raises(OSError, match="changed meanwhile"):
            file.read(file.size)


def test_a_missing_object_is_not_a_missing_bucket(url):
    with pytest.raises(FileNotFoundError, match=f"{url}/x"):
        trainref.load(f"{url}/x")
    with pytest.raises(OSError, match="bucket does not exist") as raised:
        trainref.load("s3://no-such-bucket/x")
    assert not isinstance(raised.value, FileNotFoundError)


@pytest.mark.parametrize("api", ["UploadPart", "CompleteMultipartUpload"])
def test_a_failed_upload_leaves_the_old_object(url, store, run, api):
    trainref.save(SMALL, f"{url}/x")
    store.record(run, Inject(Failure.DENIED, [api], times=None))
    with pytest.raises(PermissionError, match="403 AccessDenied") as raised:
        trainref.save(LARGE, f"{url}/x")
    assert holds(f"{url}/x", SMALL) and not store.uploads()
    shown = "".join(traceback.format_exception(raised.value))
    assert ACCESS_KEY not in shown and SECRET_KEY not in shown and raised.value.__context__ is None


def test_a_lost_reply_to_the_last_request_is_no_failure(url, store, run):
    store.record(run, Inject(Failure.LOST_REPLY, ["CompleteMultipartUpload"]))
    trainref.save(LARGE, f"{url}/x")
    assert store.stop().struck and holds(f"{url}/x", LARGE)


def test_an_array_that_changes_between_the_two_passes_is_not_committed(url, store, run, monkeypatch):
    state, sealed = {"weight": np.zeros(3_000_000, "f4")}, safetensors_file.sealed

    def changing(*arguments):
        state["weight"][0] += 1
        return sealed(*arguments)

    monkeypatch.setattr(safetensors_file, "sealed", changing)
    with pytest.raises(RuntimeError, match="changed while it was being saved"):
        trainref.save(state, f"{url}/x.safetensors")
    assert not list(run.iterdir()) and not store.uploads()


def test_too_many_parts_are_refused(url, store, monkeypatch):
    monkeypatch.setattr(upload, "_MAX_PARTS", 1)
    with pytest.raises(OSError, match="The limit is") as raised:
        trainref.save(LARGE, f"{url}/x")
    assert raised.value.errno == errno.EFBIG and not store.uploads()


def test_a_save_aborts_only_idle_uploads_of_its_own_name(url, store, s3, monkeypatch):
    for key in ("x", "x2"):
        s3.start_upload(key, b"a part")
    trainref.save(LARGE, f"{url}/x")
    assert len(store.uploads()) == 2
    monkeypatch.setattr(upload, "_ABANDONED_SECONDS", -60)
    trainref.save(LARGE, f"{url}/x")
    assert [Path(key).name for key in store.uploads()] == ["x2"]


def test_retries_draw_no_random_numbers(url, store, run):
    store.record(run, Inject(Failure.SLOW_DOWN, ["ListMultipartUploads"]))
    before = random.getstate()
    trainref.save(LARGE, f"{url}/x")
    assert store.stop().struck and random.getstate() == before


@pytest.mark.parametrize(
    ("name", "value"),
    [("AWS_ACCESS_KEY_ID", "hunter2\n"), ("AWS_ENDPOINT_URL_S3", "http://id:hunter2@127.0.0.1:0")],
)
def test_a_malformed_setting_is_refused_and_not_repeated(url, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=r"line break|endpoint must") as raised:
        trainref.load(f"{url}/x")
    assert "hunter2" not in str(raised.value)


def test_loader_workers_can_use_the_store_after_their_parent_has(url):
    class Stored(Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            signal.alarm(120)
            return trainref.load(f"{url}/x")["weight"][index]

    trainref.save(SMALL, f"{url}/x")
    assert [float(batch[0]) for batch in DataLoader(Stored(), batch_size=1, num_workers=2)] == [0, 1]
    assert holds(f"{url}/x", SMALL)


def test_keys_and_the_endpoint_may_come_from_a_profile(url, store, tmp_path, monkeypatch):
    keys = f"aws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}"
    (tmp_path / "config").write_text(f"[profile job]\nendpoint_url = {store.endpoint}\n{keys}\n")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    with pytest.raises(PermissionError, match="No keys were found"):
        trainref.load(f"{url}/x")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ALLOW_HTTP"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "job")
    assert s3_module.S3Account().arguments()["config"]["aws_endpoint_url_s3"] == store.endpoint
    trainref.save(SMALL, f"{url}/x")
    assert holds(f"{url}/x", SMALL)


@pytest.mark.parametrize(("scheme", "kind"), [("gs", "GCSStore"), ("az", "AzureStore")])
def test_a_client_is_built_for_the_other_clouds(store, monkeypatch, scheme, kind):
    """Nothing is sent."""
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS")
    key = dict.fromkeys(["client_email", "private_key", "private_key_id"], "")
    key |= {"gcs_base_url": store.endpoint, "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(key))
    for name, value in {
        "ACCOUNT_NAME": "dummy",
        "ACCOUNT_KEY": "ZHVtbXk=",
        "ENDPOINT": store.endpoint,
    }.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    assert type(bucket.Bucket(scheme, "bucket").connect(1, 1)).__name__ == kind


MEMORY = """
import sys, numpy, trainref
from peak_memory import MIB, peak_growth
state = {"weight": numpy.ones(int(sys.argv[2]) * MIB, "u1")}
print(peak_growth(lambda: trainref.save(state, sys.argv[1])) // MIB)
print((peak_growth(lambda: trainref.load(sys.argv[1])) - state["weight"].nbytes) // MIB)
"""


@pytest.mark.slow
def test_extra_memory_is_under_256_mib(url):
    variables = environment()
    variables["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).parents[3] / 'perf'}"
    printed = subprocess.check_output(
        [sys.executable, "-c", MEMORY, f"{url}/x.safetensors", "384"], env=variables
    )
    saving, loading = map(int, printed.split())
    assert saving <= 256 and loading <= 256
