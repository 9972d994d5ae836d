"""A job cannot find the user's clouds, and the store leaves nothing behind."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from trainconform.errors import UsageError
from trainconform.harness import network
from trainconform.harness.waiting import wait_until
from trainconform.stores import require_store

# It only builds the clients.
CLIENTS = """
import boto3, s3fs, obstore.store
session = boto3.Session()
print(session.client("s3").meta.endpoint_url, vars(session.get_credentials()))
files = s3fs.S3FileSystem()
print(files.s3.meta.endpoint_url, files.key)
print(obstore.sign(obstore.store.S3Store("bucket"), "GET", "key", __import__("datetime").timedelta(1)))
"""
OWNER = """
import os, sys
from trainconform.stores import running_store
with running_store(os.environ.get("STORE", "s3")) as store:
    print(*[each.pid for each in store.processes()], flush=True)
    sys.stdin.read()
"""


@pytest.mark.s3
@pytest.mark.slow
def test_clients_ignore_the_users_settings(server, tmp_path):
    theirs = "http://127.0.0.1:1/theirs"
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text(
        f"[default]\nendpoint_url={theirs}\nignore_configured_endpoint_urls=true"
    )
    (tmp_path / ".aws/credentials").write_text(
        "[default]\naws_access_key_id=theirs\naws_secret_access_key=theirs"
    )
    (tmp_path / ".config/fsspec").mkdir(parents=True)
    (tmp_path / ".config/fsspec/s3.json").write_text(
        f'{{"s3": {{"key": "theirs", "endpoint_url": "{theirs}"}}}}'
    )
    secrets = [
        *(
            "AWS_ACCESS_KEY_ID",
            "AWS_SESSION_TOKEN",
            "AWS_PROFILE",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
            "FSSPEC_S3_KEY",
        ),
        *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT_KEY", "AZURE_STORAGE_ACCOUNT_KEY"),
    ]
    addresses = [
        "AWS_ENDPOINT",
        "FSSPEC_S3_ENDPOINT_URL",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "MSI_ENDPOINT",
    ]
    user = os.environ | dict.fromkeys(secrets, "theirs") | dict.fromkeys(addresses, theirs)
    environment = server.environment(user | {"HOME": str(tmp_path), "no_proxy": "intranet"})
    assert not [name for name, value in environment.items() if value in ("theirs", theirs)]
    assert "127.0.0.1" in environment["no_proxy"].split(",")
    assert "intranet" in environment["NO_PROXY"].split(",")
    printed = subprocess.check_output([sys.executable, "-c", CLIENTS], env=environment, text=True)
    assert [line.startswith(server.endpoint) for line in printed.splitlines()] == [True] * 3
    assert "theirs" not in printed


@pytest.mark.s3
def test_it_listens_on_loopback_alone(server):
    assert network.exposed(server.processes()) == []


@pytest.mark.s3
@pytest.mark.slow
def test_nothing_is_left_when_its_owner_is_killed(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-c", OWNER], env=os.environ | {"TMPDIR": str(tmp_path)}, **pipes
    ) as owner:
        started = [psutil.Process(int(pid)) for pid in owner.stdout.readline().split()]
        sockets = [
            each.laddr for process in started[1:] for each in process.net_connections("unix") if each.laddr
        ]
        assert started
        assert any(tmp_path.iterdir())
        owner.kill()

    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_until(lambda: all(map(has_ended, started)))
    assert [*tmp_path.iterdir(), *filter(Path.exists, map(Path, sockets))] == []


def test_what_is_missing_is_named(monkeypatch):
    with pytest.raises(UsageError, match="Did you mean 'seaweedfs'"):
        require_store("seaweed")
    monkeypatch.setitem(sys.modules, "moto", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[s3\]"'):
        require_store("s3")
