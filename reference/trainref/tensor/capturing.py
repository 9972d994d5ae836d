"""How tensors and layers report to a capture that is under way. `trainref.static` has the recorder."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

from trainref import rng

if TYPE_CHECKING:
    from trainref.static.recorder import Recorder
    from trainref.tensor.number import Number


class CaptureError(RuntimeError):
    """The code does something that a captured program could not repeat."""


class _Current(threading.local):
    recorder: Recorder | None = None


current = _Current()


def next_key() -> int | Number:
    """Return the key for a random draw: in a capture, one that every run draws anew."""
    return rng.next_key() if current.recorder is None else current.recorder.next_key()


def refuse(what: str) -> None:
    """Raise if a capture is under way, since it would miss `what`."""
    if current.recorder is not None:
        raise CaptureError(f"{what} cannot be captured in a program; do it outside the captured code")
