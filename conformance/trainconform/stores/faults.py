"""The requests that a job makes, as plain data, and the ways in which a store fails them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase

from trainconform.faults.history import History

_CHANGES = {
    "PutObject": "PUT {key}",
    "CopyObject": "CopyObject {source} to {key}",
    "DeleteObject": "DELETE {key}",
    "DeleteObjects": "DELETE {key}",
    "CreateMultipartUpload": "CreateMultipartUpload {key}",
    "UploadPart": "part {part} of {key}",
    "UploadPartCopy": "part {part} of {key}",
    "CompleteMultipartUpload": "CompleteMultipartUpload {key}",
    "AbortMultipartUpload": "AbortMultipartUpload {key}",
}
_LISTINGS = dict.fromkeys(["ListObjects", "ListObjectsV2"], "LIST {key}")
_WORDS = _CHANGES | _LISTINGS | {"GetObject": "GET {key}", "HeadObject": "HEAD {key}"}


class Failure(StrEnum):
    INTERNAL_ERROR = "500 InternalError"
    SLOW_DOWN = "503 SlowDown"
    DENIED = "403 AccessDenied"
    """As with keys that have expired. Clients do not retry it."""
    DROPPED = "a dropped connection"
    """Before the request takes effect."""
    CUT_DOWNLOAD = "a connection dropped in the middle of the reply"
    LOST_REPLY = "a reply lost after the request took effect"
    HOLD = "a wait before it takes effect"
    HOLD_REPLY = "a wait for its reply"


@dataclass
class Request:
    api: str
    """Its name in S3's API reference."""
    method: str
    key: str
    """Relative to the recorded folder. In a listing it is the prefix, and in DeleteObjects the first key."""
    source: str = ""
    part: int = 0
    operations: int = 0
    """How many operations of the history came before it."""
    status: int = 0
    """0 if it got no reply."""
    failure: Failure | None = None
    truncated: bool = False
    """It is a listing, and has a next page."""

    @property
    def changes(self) -> bool:
        return self.api in _CHANGES

    @property
    def lists(self) -> bool:
        return self.api in _LISTINGS

    def __str__(self) -> str:
        return _WORDS.get(self.api, "{api} {key}").format_map(vars(self)).strip()


Fault = Callable[[Request], Failure | None]
"""Is asked about each request in turn. It runs in the store's process, so it must be picklable."""


@dataclass
class Inject:
    """Lets `skip` matching requests through, and fails the next `times`, or with None all the rest."""

    failure: Failure
    apis: Collection[str] = ()
    key: str = "*"
    changes_only: bool = False
    skip: int = 0
    times: int | None = 1
    then_all: bool = False
    """Once it has begun, every request matches."""
    _matched: int = field(default=0, init=False, repr=False)

    def __call__(self, request: Request) -> Failure | None:
        is_meant = (request.changes or not self.changes_only) and (not self.apis or request.api in self.apis)
        if not ((is_meant and fnmatchcase(request.key, self.key)) or (self.then_all and self._begun > 0)):
            return None
        self._matched += 1
        return self.failure if self._begun > 0 and (self.times is None or self._begun <= self.times) else None

    @property
    def _begun(self) -> int:
        return self._matched - self.skip


@dataclass
class StoreRecording:
    history: History
    requests: list[Request] = field(default_factory=list)

    @property
    def struck(self) -> list[Request]:
        return [each for each in self.requests if each.failure]
