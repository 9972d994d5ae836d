"""The requests to one bucket, through obstore. Each is retried, and fails with an `OSError`."""

from __future__ import annotations

import errno
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeVar

from trainref.storage import library
from trainref.storage.errors import translated
from trainref.storage.location import StorePath
from trainref.storage.s3 import S3Account

T = TypeVar("T")

Version = dict[str, str]  # as obstore has it: an ETag, and on GCS a generation

_BACKOFF = {"init_backoff": timedelta(seconds=0.2), "max_backoff": timedelta(seconds=1.5), "base": 3}
_RETRIES, _TIMEOUT_SECONDS = 10, 120
_FIRST_RETRIES, _FIRST_TIMEOUT_SECONDS = 3, 15  # a wrong endpoint should not take long to find
_IS_FINAL = re.compile(r"after (\d+) retries, max_retries: \1\b|status code: |TimedOut")
_UPLOAD_MARK = "trainrefupload"

_buckets: dict[object, Bucket] = {}


class Fetched(NamedTuple):
    data: memoryview
    size: int  # of the whole object
    version: Version


def bucket_of(path: StorePath) -> Bucket:
    """Each process has its own connections, and makes new ones if its settings change."""
    settings = [
        (name, os.environ[name]) for name in os.environ if name.startswith(("AWS", "AZURE", "GOOGLE"))
    ]
    key = os.getpid(), path.scheme, path.bucket, hash(frozenset(settings))
    return _buckets.get(key) or _buckets.setdefault(key, Bucket(path.scheme, path.bucket))


class Bucket:
    def __init__(self, scheme: str, name: str) -> None:
        self._obstore = library.obstore()
        self._name, self._url = name, f"{scheme}://{name}"
        self._s3 = S3Account() if scheme == "s3" else None
        self._kind = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}[scheme]
        self._endpoint: str | None = None
        self._has_answered = False

    def check(self, prefix: str) -> None:
        """Raise soon if the bucket cannot be listed."""
        if not self._has_answered:
            store = self._call(prefix, lambda: self.connect(_FIRST_RETRIES, _FIRST_TIMEOUT_SECONDS))
            self._call(prefix, lambda: next(iter(store.list(prefix or None, chunk_size=1)), None))
            self._has_answered = True

    def list(self, prefix: str) -> tuple[set[str], set[str]]:
        """Return the names of the objects and of the folders that are directly under a prefix."""
        found = self._call(prefix, lambda: self._store.list_with_delimiter(prefix or None))
        keys = [each["path"] for each in found["objects"]], found["common_prefixes"]
        files, folders = ({key.rpartition("/")[2] for key in each if key != prefix} for each in keys)
        return files, folders

    def head(self, key: str) -> dict[str, Any]:
        return dict(self._call(key, lambda: self._store.head(key)))

    def version(self, key: str) -> Version | None:
        try:
            return _version(self.head(key))
        except FileNotFoundError:
            return None

    def get(self, key: str, span: tuple[int, int] | None = None, version: Version | None = None) -> Fetched:
        options: dict[str, Any] = {} if span is None else {"range": span}
        if version is not None and "e_tag" in version:
            options["if_match"] = version["e_tag"]

        def get() -> Fetched:
            reply = self._store.get(key, options=options)
            meta, (start, stop) = reply.meta, reply.range
            data = memoryview(reply.bytes())
            if len(data) != stop - start:
                raise ConnectionError("The reply was cut short")
            return Fetched(data, meta["size"], _version(meta))

        return self._call(key, get)

    def put(self, key: str, data: Any, over: Version | Literal["anything"] | None = "anything") -> bool:
        """Write if the object has the version `over`, or with None if there is no object.

        False is no proof of a rival: our own first try may have taken effect, and its reply been lost.
        """
        mode = "create" if over is None else "overwrite" if over == "anything" else over
        try:
            self._call(key, lambda: self._store.put(key, data, mode=mode, use_multipart=False))
        except OSError as error:
            if over == "anything" or error.errno not in (errno.ESTALE, errno.ENOENT):
                raise
            return False
        return True

    def put_parts(self, key: str, parts: Iterator[Any], part_bytes: int, at_once: int) -> None:
        """A multipart upload. If `parts` raises, it is aborted."""
        mark = {_UPLOAD_MARK: os.urandom(16).hex()}
        options = {"attributes": mark, "chunk_size": part_bytes, "max_concurrency": at_once}
        try:
            self._call(key, lambda: self._store.put(key, parts, **options), tries=1)
        except OSError as error:
            # If the reply to the last request was lost, its repeat finds no such upload.
            try:
                found = self._call(key, lambda: self._first_byte(key).attributes)
            except OSError:
                raise error from None
            if found.get(_UPLOAD_MARK) != mark[_UPLOAD_MARK]:
                raise

    def copy(self, key: str, target: str) -> None:
        self._call(key, lambda: self._store.copy(key, target))

    def delete(self, key: str) -> None:
        try:
            self._call(key, lambda: self._store.delete(key))
        except FileNotFoundError:
            return

    def abort_uploads(self, prefix: str, is_own: Callable[[str], object], idle: float = 0) -> bool:
        """Return whether it worked. A job goes on without it, so a failure is only a warning."""
        try:
            if self._s3 is not None:
                self._s3.abort_uploads(self._name, prefix, is_own, idle)
        except OSError as error:
            warnings.warn(
                f"unfinished uploads at {self._url}/{prefix} cannot be removed ({error.strerror}). Allow "
                "s3:ListBucketMultipartUploads, s3:ListMultipartUploadParts and s3:AbortMultipartUpload, "
                "or give the bucket a lifecycle rule.",
                stacklevel=2,
            )
            return False
        return True

    def connect(self, retries: int, timeout: int) -> Any:
        """Return a new client. This sends nothing to the store."""
        arguments = self._s3.arguments() if self._s3 else {"config": {}}
        config = arguments["config"]
        self._endpoint = config.get("aws_endpoint_url_s3")
        # As `client_options`, these would displace the ones that obstore reads from the environment.
        config["timeout"] = f"{timeout}s"
        if self._endpoint and self._endpoint.startswith("http://"):
            config["allow_http"] = "true"
        retry = {"max_retries": retries, "backoff": _BACKOFF, "retry_timeout": timedelta(seconds=2 * timeout)}
        return getattr(self._obstore.store, self._kind)(self._name, retry_config=retry, **arguments)

    @functools.cached_property
    def _store(self) -> Any:
        return self.connect(_RETRIES, _TIMEOUT_SECONDS)

    def _first_byte(self, key: str) -> Any:
        return self._store.get(key, options={"range": (0, 1)})

    def _call(self, key: str, request: Callable[[], T], tries: int = 4) -> T:
        """obstore retries most failures. `tries` is for the rest: a connection that breaks in mid-request."""
        url = f"{self._url}/{key}".removesuffix("/")
        for _ in range(tries):
            try:
                return request()
            except ImportError:
                raise
            except Exception as error:
                if isinstance(error, OSError) and error.errno:
                    failure = OSError(error.errno, error.strerror, url)
                else:
                    failure = translated(error, url, self._endpoint)
                if failure.errno != errno.EIO or _IS_FINAL.search(str(error)):
                    break
        raise failure  # outside the handler, so that it has no context


def _version(meta: dict[str, Any]) -> Version:
    return {name: meta[name] for name in ("e_tag", "version") if meta[name] is not None}
