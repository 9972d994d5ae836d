import os
from types import SimpleNamespace

import pytest

from trainconform.stores import running_store


@pytest.fixture(scope="session")
def server():
    """moto, or with STORE=seaweedfs that."""
    with running_store(os.environ.get("STORE", "s3")) as store:
        yield store


@pytest.fixture
def store(server, tmp_path, monkeypatch):
    """An empty bucket that mirrors `tmp_path`, in a process whose clients lead to it."""
    wanted = server.environment(os.environ)
    for name in os.environ.keys() - wanted.keys():
        monkeypatch.delenv(name)
    for name, value in wanted.items():
        monkeypatch.setenv(name, value)
    server.mirror(tmp_path)
    return server


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture(scope="session")
def _clients():
    return {}


@pytest.fixture
def s3(store, _clients):
    """boto3 with no retries. Keys are relative to `run`, but for `s3.client`."""
    import boto3
    from botocore.config import Config

    if not _clients:
        config = Config(retries={"total_max_attempts": 1})
        _clients["s3"] = boto3.session.Session().client("s3", config=config)
    client = _clients["s3"]
    assert client.meta.endpoint_url == store.endpoint

    def call(api, key=None, **arguments):
        return getattr(client, api)(
            Bucket="trainconform", **arguments, **({"Key": f"run/{key}"} if key else {})
        )

    def start_upload(key, *parts):
        upload = {"UploadId": call("create_multipart_upload", key)["UploadId"]}
        sent = [
            {
                "PartNumber": number,
                "ETag": call("upload_part", key, PartNumber=number, Body=part, **upload)["ETag"],
            }
            for number, part in enumerate(parts, 1)
        ]
        return upload | {"MultipartUpload": {"Parts": sent}}

    return SimpleNamespace(
        client=client,
        call=call,
        put=lambda key, body=b"", **more: call("put_object", key, Body=body, **more),
        get=lambda key: call("get_object", key)["Body"].read(),
        listed=lambda: [
            each["Key"][4:] for each in call("list_objects_v2", Prefix="run/").get("Contents", [])
        ],
        start_upload=start_upload,
    )
