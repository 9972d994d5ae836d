"""Reads from another thread's stack what this process is doing, at no cost to that thread."""

import sys
import traceback
from types import FrameType

_LIBRARIES = {"trainref", "mpi4py", "numpy", "cupy", *sys.stdlib_module_names}


def user_line(thread: int) -> str:
    """Return the innermost line of the user's code in a thread, or "" if it is in none."""
    for frame in reversed(_stack(sys._current_frames().get(thread))):
        if _module(frame).partition(".")[0] not in _LIBRARIES:
            return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
    return ""


def is_saving() -> bool:
    """Say whether any thread is writing or reading a file of state."""
    stacks = map(_stack, sys._current_frames().values())
    return any(_is_in(frame, "trainref.serialization") for stack in stacks for frame in stack)


class ProgressCounter:
    """Tells a slow rank from a hung one. A slow rank keeps making new calls into trainref."""

    def __init__(self) -> None:
        self.count = 0
        self._calls: list[FrameType] | None = None

    def sample(self, thread: int | None) -> None:
        """Raise `count` on a sign of work. `thread` is the one that trains, or None while it waits."""
        stack = [] if thread is None else _stack(sys._current_frames().get(thread))
        earlier, self._calls = self._calls, _calls_in(stack)
        if earlier is not None and not set(self._calls).issubset(earlier):
            self.count += 1

    def forget(self) -> None:
        """Release the frames, which keep their variables alive."""
        self._calls = None


def _calls_in(stack: list[FrameType]) -> list[FrameType]:
    """The calls into trainref, and from it."""
    calls = []
    for frame in stack:
        if _is_in(frame, "trainref") or (frame.f_back is not None and _is_in(frame.f_back, "trainref")):
            calls.append(frame)
        if _is_in(frame, "trainref.io"):
            break  # a loader keeps polling a worker that hangs
    return calls


def _stack(innermost: FrameType | None) -> list[FrameType]:
    return [] if innermost is None else [frame for frame, _ in traceback.walk_stack(innermost)][::-1]


def _is_in(frame: FrameType, package: str) -> bool:
    return f"{_module(frame)}.".startswith(f"{package}.")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
