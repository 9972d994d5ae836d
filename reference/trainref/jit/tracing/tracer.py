"""Chooses which frames of a capture are followed, through `sys.settrace`. A debugger keeps working."""

import functools
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import Any

from trainref.autograd import PyLayer
from trainref.jit.tracing.bytecode import FrameFollower
from trainref.jit.tracing.guard_builder import GuardBuilder
from trainref.jit.tracing.side_effects import undo_changes
from trainref.nn import Layer
from trainref.tensor import capturing
from trainref.tensor.capturing import CaptureError

_Trace = Callable[[FrameType, str, Any], Any]

# These are treated like C functions: their arguments escape, and any user code that they call is followed.
_OPAQUE = (
    *("numpy", "cupy", "ml_dtypes", "random"),
    *(f"trainref.{name}" for name in ("autograd", "device", "nn.functional", "ops", "static", "tensor")),
    "trainref.arguments",
    *(f"trainref.jit.{name}" for name in ("capture", "exporting", "pytree", "tracing.tracer")),
)
# These modules hold no model state, so nothing is followed until they return.
_MUTED = (
    *("abc", "bdb", "copyreg", "importlib", "inspect", "linecache"),
    *("logging", "pdb", "re", "traceback", "typing", "warnings"),
    "trainref.jit.deferred",
)
# Python 3.12 reports instructions only if some frame has asked for them before settrace. And it crashes
# if such a frame runs in a thread that is not traced, while another one is.
_IS_312 = sys.version_info[:2] == (3, 12)
_UNSEEN = "code that went unseen, as when a debugger takes over"
_OPAQUE_METHODS = {each.__code__ for each in (Layer.__setattr__, Layer._own_members)}


class Tracer:
    def __init__(self) -> None:
        self.builder = GuardBuilder()
        self._followers: dict[FrameType, FrameFollower] = {}
        self._inner_code: set[CodeType] = set()
        self._muted_by: object = None
        self._is_lost = False
        self._refusal: CaptureError | None = None
        self._thread = threading.get_ident()
        self._outer: Any = None
        self._trace = self._on_call

    @contextmanager
    def following(self) -> Iterator[None]:
        self._outer = sys.gettrace()
        if _IS_312:
            idle: Any = (None for _ in ())
            idle.gi_frame.f_trace_opcodes = True
        gc.callbacks.append(self._on_collection_end)  # first, or a start could go without its end
        gc.callbacks.insert(0, self._on_collection_start)
        sys.settrace(self._trace)
        try:
            yield
        finally:
            found = sys.gettrace()
            sys.settrace(self._outer if found is self._trace or found is None else found)
            if found is not self._trace or self._muted_by is not None:
                self.builder.unguarded.append(_UNSEEN)
            gc.callbacks.remove(self._on_collection_start)
            gc.callbacks.remove(self._on_collection_end)
        if self._refusal is not None:
            raise self._refusal

    @contextmanager
    def isolating(self, layer: type[PyLayer], arguments: tuple[Any, ...]) -> Iterator[None]:
        """A PyLayer runs again at each call, so guard none of its reads, and undo its changes."""
        outer, isolated = self.builder, GuardBuilder()
        isolated.add(layer, layer.__name__)
        for argument in filter(outer.is_external, arguments):
            isolated.add(argument, outer.name_of(argument))
        self.builder = isolated
        try:
            yield
        finally:
            self.builder = outer
            undo_changes(isolated)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> _Trace | None:
        theirs: _Trace | None = None
        if self._outer is not None:
            theirs = self._outer(frame, event, argument)
            if sys.gettrace() is not self._trace:  # coverage.py puts itself back
                sys.settrace(self._trace)
        if self._muted_by is not None or self._is_lost:
            return theirs
        caller = self._followers.get(frame.f_back)  # type: ignore[arg-type]
        awaiting = caller if caller is not None and caller.awaited is frame.f_code else None
        follower = self._enter(frame, is_called_directly=caller is not None)
        if follower is None and awaiting is None and self._muted_by is None:
            return theirs

        def on_event(frame: FrameType, event: str, argument: Any) -> _Trace:
            nonlocal theirs
            if event == "opcode":
                if follower is not None:
                    self._step(follower)
                return on_event
            if theirs is not None:
                theirs = theirs(frame, event, argument) or theirs
            if event == "exception" and follower is not None:
                follower.may_go_anywhere()
            if event == "return":
                self._leave(frame, awaiting, argument)
                if _IS_312:
                    frame.f_trace_opcodes = False  # a generator may go on after the capture
            return on_event

        frame.f_trace = on_event  # Python 3.13 wants it first
        frame.f_trace_lines, frame.f_trace_opcodes = theirs is not None, follower is not None
        return on_event

    def _step(self, follower: FrameFollower) -> None:
        if self._is_lost:
            return
        try:
            follower.step()
        except CaptureError as error:  # raised from here, it would end the tracing
            self._refusal = error
        except Exception as error:  # an object that is not what it claims to be must not stop the model
            self._is_lost = True
            self.builder.unguarded.append(f"code that could not be followed ({error!r})")

    def _enter(self, frame: FrameType, is_called_directly: bool) -> FrameFollower | None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if code in _OPAQUE_METHODS:
            if code is Layer._own_members.__code__:
                self.builder.members(frame.f_locals["self"])
            self._muted_by = frame
            return None
        if _is_in(module, _OPAQUE):
            return None
        is_own = _is_in(module, ("trainref",))
        is_another_capture = module.startswith("trainref.jit") and capturing.current.recorder is None
        if _is_in(module, _MUTED) or is_another_capture or _is_outside_the_model(frame):
            self._muted_by = frame
            return None
        functions = self.builder.functions_with(code)
        # What opaque code calls is not followed, unless that code was given the function.
        if not is_called_directly and not functions and code not in self._inner_code:
            return None
        if not is_own:
            for function in list(functions):
                self.builder.closure(function)
        self._inner_code.update(each for each in code.co_consts if isinstance(each, CodeType))
        follower = self._followers[frame] = FrameFollower(frame, self.builder, _is_followed, is_own)
        return follower

    def _leave(self, frame: FrameType, awaiting: FrameFollower | None, result: Any) -> None:
        if self._muted_by is frame:
            self._muted_by = None
        follower = self._followers.pop(frame, None)
        if follower is not None and follower.has_missed_something():
            self.builder.unguarded.append(_UNSEEN)
        if self._is_lost:
            return
        if awaiting is not None and awaiting.awaited is frame.f_code:
            awaiting.deliver(result)
        elif follower is not None:
            self.builder.escape(result)

    # Finalizers and other libraries' callbacks run in the middle of anything.

    def _on_collection_start(self, phase: str, info: object) -> None:
        if phase == "start" and self._muted_by is None and threading.get_ident() == self._thread:
            self._muted_by = gc

    def _on_collection_end(self, phase: str, info: object) -> None:
        if phase == "stop" and self._muted_by is gc:
            self._muted_by = None


def _is_followed(function: FunctionType) -> bool:
    """Whether the tracer will see what this function reads from its arguments."""
    code, module = function.__code__, function.__globals__.get("__name__", "")
    return code is PyLayer.apply.__code__ or not (code in _OPAQUE_METHODS or _is_in(module, _OPAQUE + _MUTED))


def _is_in(module: object, packages: tuple[str, ...]) -> bool:
    return isinstance(module, str) and (module in packages or module.startswith(_prefixes(packages)))


@functools.cache
def _prefixes(packages: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{package}." for package in packages)


def _is_outside_the_model(frame: FrameType) -> bool:
    """A finalizer, the stream that `print` writes to, or a signal's handler, which gets the running frame."""
    if frame.f_code.co_name == "__del__":
        return True
    given = list(frame.f_locals.values())
    if frame.f_code.co_name in ("write", "flush"):
        return any(each is sys.stdout or each is sys.stderr for each in given)
    given += [item for each in given if type(each) is tuple and len(each) == 2 for item in each]
    return any(each is frame.f_back for each in given)
