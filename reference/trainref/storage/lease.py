"""A lock in an object store. Its holder keeps it while it lives, and a dead one's is taken over.

The lock is a small object, changed only by conditional writes. A job that finds it held looks for the
holder's process, if that is on its own machine. Otherwise it writes a question into the lock, which a thread
of a live holder answers. No answer means a dead holder, so no clocks are compared.

A holder that was only suspended or cut off is fenced: it reads the lock before each commit and each deletion,
and raises once the lock is another's.
"""

from __future__ import annotations

import functools
import json
import logging
import os
import re
import socket
import threading
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainref.storage.bucket import Version, bucket_of
from trainref.storage.location import StorePath

logger = logging.getLogger(__name__)

WATCH_SECONDS = 5.0
ANSWER_SECONDS = 20.0

Record = dict[str, Any]  # empty if the lock is free

_held: list[Lease] = []
_silent: set[str] = set()  # processes that did not answer, so that their other locks cost no second wait


def lease_over(path: StorePath) -> Lease | None:
    return next((lease for lease in tuple(_held) if lease.covers(path)), None)


class Lease:
    """Guards the objects whose paths from the lock's folder match `names`. `subject` is for messages."""

    def __init__(self, lock: StorePath, names: re.Pattern[str], subject: StorePath) -> None:
        self._bucket, self._lock, self._names, self._subject = bucket_of(lock), lock, names, subject
        self._prefix = lock.key.removesuffix(lock.name)
        self._own: Record = {
            "token": os.urandom(16).hex(),
            "url": str(lock),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "machine": _machine(),
            "started": _start_time(os.getpid()),
            "process": _process_id(os.getpid()),
            "answers": 0,
            "asked": False,
        }
        self._released = threading.Event()
        self.may_leave_uploads = False
        self._acquire()
        _held.append(self)
        threading.Thread(target=self._watch, name="trainref-lease", daemon=True).start()
        try:
            self._abort_uploads()
        except BaseException:
            self._stop()
            raise

    def covers(self, path: StorePath) -> bool:
        return (path.scheme, path.bucket) == (self._lock.scheme, self._lock.bucket) and self._is_own(path.key)

    def check(self) -> None:
        """Raise unless the lock is still ours."""
        if self._confirm() is None:
            raise RuntimeError(
                f"another job has taken over {self._subject}, or its lock was removed. This job was stopped "
                "before it could change anything there."
            )

    def release(self) -> None:
        """The object is emptied, because a deletion cannot be made conditional."""
        if self not in _held:
            return
        self._stop()
        try:
            self._abort_uploads()
            for _ in range(5):
                if (version := self._confirm()) is None or self._write({}, version):
                    return
        except OSError as error:
            warnings.warn(f"the lock on {self._subject} is left to the next job: {error}", stacklevel=2)

    def _stop(self) -> None:
        _held.remove(self)
        self._released.set()

    def _acquire(self) -> None:
        asked, deadline, refusals = None, 0.0, 0
        while refusals < 10:
            holder, version = self._read()
            if holder.get("token") == self._own["token"]:
                return  # the reply to our write was lost
            is_alive = bool(holder) and self._is_alive(holder)
            if is_alive is None and asked is None:
                if not holder["asked"] and not self._write(holder | {"asked": True}, version):
                    refusals += 1
                    continue
                asked, deadline = holder | {"asked": True}, time.monotonic() + ANSWER_SECONDS
                logger.warning(
                    "%s is locked by a job on %s. Waiting up to %g s for a sign of life",
                    *(self._subject, holder["host"], ANSWER_SECONDS),
                )
            elif is_alive or (is_alive is None and holder != asked):
                raise RuntimeError(
                    f"another job is using {self._subject} (process {holder['pid']} on {holder['host']}). "
                    "Wait for it to end, or give this job another `out` folder."
                )
            elif is_alive is None and time.monotonic() < deadline:
                time.sleep(WATCH_SECONDS / 10)
            else:
                self.may_leave_uploads |= bool(holder)
                if self._write(self._own, version):
                    _silent.update([holder["process"]] if is_alive is None else [])
                    return
                refusals += 1
        raise RuntimeError(f"cannot lock {self._subject}: the store refuses each conditional write")

    def _is_alive(self, holder: Record) -> bool | None:
        """None if only the holder can tell."""
        if holder["url"] != self._own["url"] or holder["process"] in _silent:
            return False  # a copy of the folder has a copy of its lock
        if holder["process"] == self._own["process"]:
            return any(lease._own["token"] == holder["token"] for lease in _held)
        if self._own["machine"] and holder["machine"] == self._own["machine"]:
            return bool(_start_time(holder["pid"]) == holder["started"])
        return None

    def _confirm(self) -> Version | None:
        """Answer a question, if there is one. Return the lock's version if it is still ours."""
        for _ in range(10):
            holder, version = self._read()
            if holder.get("token") != self._own["token"]:
                return None
            if not holder["asked"]:
                break
            self._write(self._own | {"answers": holder["answers"] + 1}, version)
        return version

    def _watch(self) -> None:
        while not self._released.wait(WATCH_SECONDS):
            with suppress(OSError):
                if self._confirm() is None:
                    return

    def _abort_uploads(self) -> None:
        if self.may_leave_uploads:
            # They are listed before the lock is read, so none can be a successor's.
            is_done = self._bucket.abort_uploads(
                self._prefix, lambda key: self._is_own(key) and self._confirm() is not None
            )
            self.may_leave_uploads = not is_done

    def _is_own(self, key: str) -> bool:
        return key.startswith(self._prefix) and bool(self._names.fullmatch(key.removeprefix(self._prefix)))

    def _read(self) -> tuple[Record, Version | None]:
        """A damaged lock is free: its holder would not know it either."""
        try:
            data, _, version = self._bucket.get(self._lock.key)
        except FileNotFoundError:
            return {}, None
        with suppress(ValueError):
            found = json.loads(bytes(data))
            if isinstance(found, dict) and all(type(found.get(k)) is type(v) for k, v in self._own.items()):
                return found, version
        return {}, version

    def _write(self, record: Record, over: Version | None) -> bool:
        return self._bucket.put(self._lock.key, json.dumps(record).encode(), over)


@functools.cache
def _process_id(pid: int) -> str:
    return os.urandom(16).hex()


def _machine() -> str:
    """What two processes share if each can see the other in /proc. Empty where there is none."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        is_own_proc = Path("/proc/self").readlink().name == str(os.getpid())
        return f"{boot} {Path('/proc/self/ns/pid').readlink()} {os.getuid()}" if is_own_proc else ""
    except OSError:
        return ""


def _start_time(pid: int) -> str:
    """It tells a process from a later one with its id. Empty for one that has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return ""
    return "" if state in (b"Z", b"X") else fields[18].decode()


os.register_at_fork(after_in_child=_held.clear)
