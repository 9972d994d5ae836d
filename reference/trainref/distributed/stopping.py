"""A request to stop that waits for the end of the step. If a rank hangs, that end never comes."""

import time

_requested_at: float | None = None


def request_stop() -> None:
    """From now on, wait only briefly for a rank that hangs. A signal handler may call this."""
    global _requested_at
    if _requested_at is None:
        _requested_at = time.monotonic()


def withdraw_stop() -> None:
    global _requested_at
    _requested_at = None


def requested_at() -> float | None:
    """Return the `time.monotonic()` of the request that stands, if any."""
    return _requested_at
