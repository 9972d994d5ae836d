"""The requests that a job makes, as plain data, and the ways in which a store fails them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase
from pathlib import Path

from trainconform.faults.history import History, Kind, Operation
from trainconform.faults.state import FolderState
from trainconform.faults.write_faults import WriteFault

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
_KINDS = {
    **dict.fromkeys(["PutObject", "CopyObject", "CompleteMultipartUpload"], Kind.WRITE),
    **dict.fromkeys(["DeleteObject", "DeleteObjects"], Kind.REMOVE),
}
_LISTINGS = dict.fromkeys(["ListObjects", "ListObjectsV2"], "LIST {key}")
_WORDS = _CHANGES | _LISTINGS | {"GetObject": "GET {key}", "HeadObject": "HEAD {key}"}


class Failure(StrEnum):
    INTERNAL_ERROR = "500 InternalError"
    SLOW_DOWN = "503 SlowDown"
    DENIED = "403 AccessDenied"
    """As with keys that have expired. Clients do not retry it."""
    NO_SUCH_BUCKET = "404 NoSuchBucket"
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
    port: int = 0
    """The client's end of the connection."""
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

    def as_operation(self) -> Operation:
        """For a request that changes the store, before it has."""
        kind = _KINDS.get(self.api, Kind.UPLOAD)
        kind = Kind.MKDIR if kind == Kind.WRITE and self.key[-1:] in ("", "/") else kind
        return Operation(
            kind, self.key.removesuffix("/") or ".", synced=kind == Kind.WRITE, request=str(self)
        )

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
class FailedRequest(WriteFault):
    """Fails the request that the trigger stands for, and those like it that follow, `times` in all."""

    failure: Failure
    times: int = 1
    _made: int = field(default=0, init=False)

    def failure_of(self, operation: Operation) -> Failure | None:
        """Call it with each request that changes the store, before that is recorded."""
        trigger = self.trigger
        is_like = trigger.like == (operation.kind, trigger.pattern(operation.name))
        self.active = is_like and trigger.rank in (None, operation.rank) and trigger.earlier <= 0
        self.active &= self._made < self.times
        self._made += self.active
        return self.failure if self.active else None

    def see(self, operation: Operation, pid: int, root: Path, state: FolderState) -> None:
        self.trigger.is_due(operation)
        self.hit = self.hit or (operation if self.active else None)

    def __str__(self) -> str:
        return f"`{self.hit}` fails with {self.failure}" + (
            ", and so do those like it" if self.times > 1 else ""
        )


@dataclass
class StoreRecording:
    history: History
    requests: list[Request] = field(default_factory=list)

    @property
    def struck(self) -> list[Request]:
        return [each for each in self.requests if each.failure]
