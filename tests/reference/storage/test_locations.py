"""A URL is used or refused, and never taken for a local path. Nothing here sends a request."""

import os
import pickle
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trainref
from reference.training.toy_job import make_trainer
from trainref.io import ShardedStream
from trainref.storage import StorePath, locate
from trainref.storage.errors import translated
from trainref.text import BertTokenizer
from trainref.training import JsonLog

SECRET = "hunter2/hunter2"


@pytest.fixture(autouse=True)
def _nothing_is_created(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.iterdir())


@settings(derandomize=True, max_examples=50, database=None)
@given(st.sampled_from(["s3", "gs", "az"]), st.lists(st.text("ab %#@:é+", min_size=1), max_size=3))
def test_a_url_keeps_its_names(scheme, names):
    path = locate(text := "/".join([f"{scheme}://bucket", *names]))
    assert path == StorePath(scheme, "bucket", "/".join(names)) == locate(text + "/")
    assert (str(path), (path / "x.pdz").parent, pickle.loads(pickle.dumps(path))) == (text, path, path)


@pytest.mark.parametrize("name", ["s3", "run:1/x", "./s3://x", "/data/s3://x", "C:/x"])
def test_other_names_are_local(name):
    assert locate(name) == Path(name)


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        (f"s3://id:{SECRET}@bucket/x", "no user, password"),
        (f"az://container/x?sig={SECRET}", "belong in the environment"),
        (f"https://id:{SECRET}@host/x", "https:// URLs are not supported"),
        (f"simplecache::s3://id:{SECRET}@bucket/x", "not supported"),
        (Path(f"s3://id:{SECRET}@bucket/x"), "Pass a URL as a str"),
        ("s3://", "bucket's name"),
        ("s3://bucket/../x", "must be relative"),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url, reason):
    for call in (
        trainref.load,
        trainref.jit.load,
        lambda to: trainref.save({}, to),
        lambda to: make_trainer(to, 1),
    ):
        with pytest.raises(ValueError, match=reason) as raised:
            call(url)
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "call",
    [
        JsonLog,
        BertTokenizer,
        BertTokenizer.from_pretrained,
        trainref.autotune.set_config,
        lambda url: ShardedStream([url]),
    ],
)
def test_what_reads_only_local_files_says_so(call):
    with pytest.raises(ValueError, match="cannot be a URL"):
        call("s3://bucket/x")


def test_out_cannot_be_mistaken_for_a_folder():
    out = make_trainer("s3://bucket/run", 1).out
    assert str(out / "model.pdz") == "s3://bucket/run/model.pdz"
    with pytest.raises(TypeError, match="StorePath"):
        os.fspath(out / "notes.txt")
    with pytest.raises(ValueError, match="name of a file"):
        trainref.save({}, "s3://bucket")


def test_obstore_is_needed_only_for_a_url():
    code = (
        "import sys; sys.modules['obstore'] = None; import trainref.training; trainref.load('s3://bucket/x')"
    )
    last = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[
        -1
    ]
    assert last.startswith("ImportError: URLs need obstore") and '".[s3]"' in last


@pytest.mark.parametrize(
    "text",
    [
        "non-2xx status code: 403 Forbidden: <Error><Code>InvalidToken</Code><Token-0>hunter2</Token-0>",
        "Error performing GET https://host/x?sig=hunter2 in 1s",
        "bad proxy http://id:hunter2@host",
        f"cannot parse the key {SECRET}",
    ],
)
def test_a_clients_error_loses_its_keys(text, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", SECRET)
    assert "hunter2" not in str(translated(Exception(text), "az://container/x", None))
