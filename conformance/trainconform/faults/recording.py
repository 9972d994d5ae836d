"""Takes an image of a folder between each two file operations of this process."""

import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn

from trainconform.faults import image, strace
from trainconform.faults.image import Image

Recording = Callable[[], AbstractContextManager[list[Image]]]
"""Records while it is entered. The list is whole afterwards."""

# A pending signal would restart a copy for ever, so those are seen at the `close` that follows.
_STOP_AFTER = (
    *strace.OPENS,
    *strace.WRITES,
    *strace.RENAMES,
    *strace.LINKS,
    *strace.MKDIRS,
    *strace.REMOVALS,
    "close",
)
_AUDITED = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate")


def by_system_calls(folder: Path) -> Recording:
    """Reaches native code: strace stops us after each call, and a watcher looks and lets us go on.

    It forks the watcher, so call it before any thread or device starts.
    """
    trace_reader, trace_writer = os.pipe()
    images_reader, images_writer = os.pipe()
    if os.fork() == 0:
        os.close(trace_writer)
        _watch(os.fdopen(trace_reader, "rb"), folder, os.fdopen(images_writer, "wb"))
    os.close(trace_reader)
    os.close(images_writer)

    @contextmanager
    def recording() -> Iterator[list[Image]]:
        images = [image.take(folder)]
        with os.fdopen(trace_writer, "wb") as trace:
            with strace.attached(trace, f"{strace.call_set(_STOP_AFTER)}:signal=STOP"):
                yield images
            # A fork of ours may hold the pipe open, so the watcher cannot wait for its end.
            trace.write(b"\nend\n")
        with os.fdopen(images_reader, "rb") as answer:
            images += [*pickle.load(answer), image.take(folder)]

    return recording


def _watch(trace: IO[bytes], folder: Path, answer: IO[bytes]) -> NoReturn:
    try:
        images, signalled = [], set()
        for line in iter(trace.readline, b"end\n"):
            if not line:
                break
            thread = line.partition(b" ")[0]
            if b"--- SIGSTOP" in line:
                signalled.add(thread)
            # Other threads report the same stop, perhaps after we have ended it.
            elif b"--- stopped by" in line and thread in signalled:
                signalled.remove(thread)
                images.append(_steady_image(folder))
                with suppress(ProcessLookupError):
                    os.kill(int(thread), signal.SIGCONT)
        pickle.dump(images, answer)
        answer.flush()
    finally:
        os._exit(0)


def _steady_image(folder: Path) -> Image:
    """Another thread may be finishing a call while the stop spreads."""
    last = image.take(folder)
    while (again := image.take(folder)) != last:
        last = again
    return last


def by_audit_hooks(folder: Path) -> Recording:
    """Reaches only what is done through Python: it looks before each operation, and just after an open."""
    images: list[Image] = []
    looking = False

    def look() -> None:
        nonlocal looking
        if images and not looking:
            looking = True
            try:
                images.append(_steady_image(folder))
            finally:
                looking = False

    def look_once(*_: Any) -> None:
        sys.setprofile(None)
        look()

    def on_audit(event: str, arguments: tuple[Any, ...]) -> None:
        if images and not looking and event in _AUDITED:
            look()
            if event == "open" and opens_to_write(arguments):
                sys.setprofile(
                    lambda frame, kind, _: look_once() if frame.f_code is not on_audit.__code__ else None
                )

    @contextmanager
    def recording() -> Iterator[list[Image]]:
        images.append(image.take(folder))
        sys.addaudithook(on_audit)
        whole: list[Image] = []
        yield whole
        look()
        whole += images
        images.clear()

    return recording


def opens_to_write(audited: tuple[Any, ...]) -> bool:
    """For the arguments of the audit event `open`."""
    return bool(audited[2] & (os.O_WRONLY | os.O_RDWR))
