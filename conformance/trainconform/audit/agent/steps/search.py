"""Finds the objects that the script holds, and what it calls them. It runs none of their code."""

from __future__ import annotations

import dis
import os
import sys
import traceback
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

_MAX_DEPTH = 4
_MAX_OBJECTS = 1500
_MAX_ITEMS = 16
_MAX_NUMBERS = 200
_CO_OPTIMIZED = 1
_PLAIN = (
    *(str, bytes, int, float, type(None), type),
    *(ModuleType, FunctionType, BuiltinFunctionType, MethodType),
)
_AGENT = __file__.rsplit("/", 2)[0]
_STANDARD = os.__file__.rpartition("/")[0]


class Found(NamedTuple):
    name: str
    value: Any
    depth: int
    code: CodeType | None
    """Where its variable or attribute may be assigned."""

    @property
    def place(self) -> str:
        return _assignment(self.code, self.name.rpartition(".")[2]) if self.code else ""


@lru_cache(maxsize=4096)
def is_script(file: str) -> bool:
    """Whether the file is the job's own, rather than a library's."""
    if file == getattr(sys.modules.get("__main__"), "__file__", None):
        return True
    libraries = [getattr(sys.modules.get(name), "__path__", [_AGENT])[0] for name in ("torch", "trainref")]
    is_installed = "/site-packages/" in file or "/dist-packages/" in file
    return not (
        is_installed or file.startswith(("<frozen", *(f"{x}/" for x in (_AGENT, _STANDARD, *libraries))))
    )


def is_scripts_class(kind: type) -> bool:
    return is_script(getattr(sys.modules.get(kind.__module__), "__file__", None) or "<frozen")


def script_frames() -> list[FrameType]:
    """Outermost first."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if is_script(frame.f_code.co_filename):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def loop_owner() -> str:
    """The library whose loop, or else whose optimizer wrapper, is making this step."""
    packages = set()
    frame: FrameType | None = sys._getframe()
    while frame:
        packages.add(str(frame.f_globals.get("__name__")).partition(".")[0].removeprefix("pytorch_"))
        frame = frame.f_back
    return next((each for each in ("lightning", "transformers", "accelerate") if each in packages), "")


def is_from_signal_handler(error: BaseException) -> bool:
    """The job's handler can interrupt the agent, and then the job must get what it raises."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # A library's handler is known by its argument: the frame that it interrupted.
        is_given_caller = frame.f_back and any(each is frame.f_back for each in frame.f_locals.values())
        file = frame.f_code.co_filename
        if is_script(file) or (is_given_caller and not file.startswith(_AGENT)):
            return True
    return False


def place_of(code: CodeType, line: int | None) -> str:
    return f"{code.co_filename.rpartition('/')[2]}:{line}"


def attributes(value: Any) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def items(value: Any, limit: int) -> list[tuple[Any, Any]] | None:
    """The first entries of a dict, list or tuple. None for anything else."""
    kind = type(value)
    if issubclass(kind, dict):
        return [each for each in islice(dict.items(value), limit) if type(each[0]) in (str, int)]
    base: Any = next((each for each in (list, tuple) if issubclass(kind, each)), None)
    return base and list(enumerate(islice(base.__iter__(value), limit)))


def held_by_script(leaves: tuple[type, ...]) -> list[Found]:
    """Each object under its shortest name. Instances of `leaves` are not looked into."""
    queue, seen, found = deque(_variables()), set(), list[Found]()
    while queue and len(found) < _MAX_OBJECTS:
        each = queue.popleft()
        kind = type(each.value)
        if id(each.value) in seen or issubclass(kind, _PLAIN):
            continue
        seen.add(id(each.value))
        found.append(each)
        if each.depth < _MAX_DEPTH and not issubclass(kind, leaves) and kind.__module__ != "logging":
            queue.extend(_inside(each))
    return found


def numbers(found: list[Found]) -> dict[str, Any]:
    """The script's variables that are numbers, and those in its small collections and its own objects."""
    named = [(each.name, each.value) for each in _variables()]
    for each in found:
        if each.depth <= 1 and len(entries := items(each.value, _MAX_ITEMS) or ()) < _MAX_ITEMS:
            named += [(f"{each.name}[{key!r}]", value) for key, value in entries]
            if is_scripts_class(type(each.value)):
                named += [(f"{each.name}.{key}", value) for key, value in attributes(each.value).items()]
    return dict(islice((each for each in named if type(each[1]) in (int, float)), _MAX_NUMBERS))


def _inside(owner: Found) -> Iterator[Found]:
    depth = owner.depth + 1
    for key, value in items(owner.value, _MAX_ITEMS) or ():
        yield Found(f"{owner.name}[{key!r}]", value, depth, None)
    if fields := attributes(owner.value):
        code = getattr(type(owner.value).__init__, "__code__", None)
        code = code if code and is_script(code.co_filename) else None
        # A PyTorch module's other dicts hold only its tensors and hooks.
        is_module = "_modules" in fields and "_parameters" in fields
        for name, value in [*fields.items(), *(items(fields["_modules"], 64) or () if is_module else ())]:
            is_bookkeeping = is_module and name.startswith("_") and issubclass(type(value), (dict, set))
            if not is_bookkeeping and not issubclass(type(value), _PLAIN):
                yield Found(f"{owner.name}.{name}", value, depth, code)


def _variables() -> Iterator[Found]:
    frames, seen = script_frames(), set()
    for frame in frames:
        yield from (Found(name, value, 0, frame.f_code) for name, value in _locals(frame).items())
    for frame in frames:
        if id(frame.f_globals) not in seen:
            seen.add(id(frame.f_globals))
            own = [each for each in frame.f_globals.items() if not each[0].startswith("__")]
            yield from (Found(name, value, 0, None) for name, value in own)


def _locals(frame: FrameType) -> dict[str, Any]:
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & _CO_OPTIMIZED
    # Reading f_locals would change the dict that locals() has returned.
    if is_copy and {"locals", "vars", "exec", "eval"} & set(frame.f_code.co_names):
        return {}
    variables = frame.f_locals
    found = {name: value for name, value in variables.items() if not name.startswith("__")}
    if is_copy:
        variables.clear()  # or it would keep the old values alive
    return found


def ignores_arguments(code: CodeType) -> bool:
    return not code.co_cellvars and not any("LOAD_FAST" in each.opname for each in dis.get_instructions(code))


@lru_cache(maxsize=1024)
def _assignment(code: CodeType, name: str) -> str:
    """The first line that assigns something other than a constant to that name."""
    lines, line, previous = dict(dis.findlinestarts(code)), None, ["", ""]
    for each in dis.get_instructions(code):
        line = lines.get(each.offset, line)
        target = each.argval[0] if each.opname.startswith("STORE_FAST_") else each.argval
        source = previous[-2 if each.opname == "STORE_ATTR" else -1]
        if each.opname.startswith("STORE_") and target == name and source != "LOAD_CONST":
            return place_of(code, line)
        previous = [previous[-1], each.opname]
    return ""
