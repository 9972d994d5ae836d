"""Writes an object as a file. It appears whole at `commit`, or not at all.

What fits in one part is one request. More is a multipart upload, whose parts go out while the next is filled.
"""

import errno
import io
import queue
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from trainref.storage.bucket import bucket_of
from trainref.storage.lease import lease_over
from trainref.storage.location import StorePath

PART_BYTES = 16 * 2**20
_PARTS_AT_ONCE = 6
_MAX_PARTS = 10_000  # S3's limit
_ABANDONED_SECONDS = 15 * 60  # longer than all tries of a request take

_COMMIT, _ABORT = object(), object()


class Upload(io.RawIOBase):
    """`is_new` says that no one else can have written, or begun to write, this name."""

    def __init__(self, path: StorePath, is_new: bool) -> None:
        self._bucket, self._path, self._is_new = bucket_of(path), path, is_new
        self._lease = lease_over(path)
        self._part, self._filled, self._part_count = np.empty(PART_BYTES, np.uint8), 0, 0
        self._parts: queue.Queue[Any] = queue.Queue(1)
        self._sender: threading.Thread | None = None
        self._has_ended = False
        self._error: BaseException | None = None
        if self._lease is not None and is_new:
            self._lease.may_leave_uploads = True  # the other ranks are writing too

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = np.frombuffer(data, np.uint8)
        total = len(rest)
        while len(rest):
            if self._filled == PART_BYTES:
                self._send_part()
                self._part, self._filled = np.empty(PART_BYTES, np.uint8), 0
            count = min(len(rest), PART_BYTES - self._filled)
            self._part[self._filled : self._filled + count] = rest[:count]
            self._filled, rest = self._filled + count, rest[count:]
        return total

    def commit(self) -> None:
        if self._sender is None:
            self._put_whole(self._part[: self._filled])
            return
        self._send_part()
        # The queue holds one part, so the first was taken and the upload is open. A job that takes over after
        # this check aborts it before it looks at the folder.
        if self._lease is not None and self._error is None:
            self._lease.check()
        self._end(_COMMIT)
        if self._error is not None:
            raise self._error

    def abort(self) -> None:
        self._end(_ABORT)

    def _put_whole(self, data: Any) -> None:
        if self._lease is None or self._is_new:
            self._bucket.put(self._path.key, data)
            return
        for _ in range(5):
            # The version is from before the check, so a successor's object is never replaced.
            version = self._bucket.version(self._path.key)
            self._lease.check()
            if self._bucket.put(self._path.key, data, over=version):
                return
        raise OSError(errno.EBUSY, "The object keeps being changed by someone else", str(self._path))

    def _send_part(self) -> None:
        if self._error is not None:
            raise self._error
        if self._part_count == _MAX_PARTS:
            raise OSError(errno.EFBIG, f"The limit is {_MAX_PARTS * PART_BYTES} bytes", str(self._path))
        if self._sender is None:
            if self._lease is not None:
                self._lease.may_leave_uploads = True
            elif not self._is_new:
                self._bucket.abort_uploads(self._path.key, self._path.key.__eq__, _ABANDONED_SECONDS)
            sender = threading.Thread(target=self._send, name="trainref-upload", daemon=True)
            sender.start()
            self._sender = sender
        self._parts.put(self._part[: self._filled])
        self._part_count += 1

    def _end(self, how: object) -> None:
        if self._sender is not None and not self._has_ended:
            self._parts.put(how)
            self._has_ended = True
            self._sender.join()

    def _send(self) -> None:
        queued = self._queued()
        try:
            self._bucket.put_parts(self._path.key, _until_aborted(queued), PART_BYTES, _PARTS_AT_ONCE)
        except BaseException as error:
            self._error = error
        for _ in queued:  # or the writer would wait for room
            pass

    def _queued(self) -> Iterator[Any]:
        while (part := self._parts.get()) is not _COMMIT:
            yield part
            if part is _ABORT:
                return


def _until_aborted(queued: Iterator[Any]) -> Iterator[Any]:
    """obstore calls this from inside its runtime, where no request can be made."""
    for part in queued:
        if part is _ABORT:
            raise InterruptedError(errno.EINTR, "The upload was given up")
        yield part
