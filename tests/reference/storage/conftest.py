import pytest

from stores.conftest import _clients, run, s3, server, store  # noqa: F401
from trainref.storage import bucket, upload


@pytest.fixture
def url(store, run):  # noqa: F811
    """Its objects are mirrored in the folder `run`."""
    return store.url_of(run)


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """Short waits between tries, and the smallest parts that S3 takes."""
    for name in ("init_backoff", "max_backoff"):
        monkeypatch.setitem(bucket._BACKOFF, name, bucket._BACKOFF[name] / 200)
    monkeypatch.setattr(upload, "PART_BYTES", 5 * 2**20)
