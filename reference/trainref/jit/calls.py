"""What a call in captured code reads, if the function is written in C and so cannot be followed."""

import re
import sys
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from types import BuiltinMethodType, FrameType, MethodWrapperType, WrapperDescriptorType
from typing import Any

from trainref.jit.guards import ABSENT
from trainref.jit.known import UNKNOWN
from trainref.jit.surroundings import Call, Surroundings, is_key
from trainref.tensor.capturing import CaptureError
from trainref.tensor.number import Number


def result_of(function: Any, arguments: list[Any], frame: FrameType, around: Surroundings) -> Any:
    """The result, UNKNOWN or a `Call`. The arguments are all positional."""
    escape = around.escape
    is_bound = isinstance(function, BuiltinMethodType | MethodWrapperType)
    owner, name = (function.__self__, function.__name__) if is_bound else (None, "")
    if isinstance(function, WrapperDescriptorType) and arguments:  # as in object.__setattr__(self, ...)
        owner, name, rest = arguments[0], function.__name__, arguments[1:]
    else:
        rest = arguments
    if owner is sys.modules["builtins"]:
        owner, name = None, ""

    match arguments:
        case [value, _] if function is isinstance:
            around.kind(value)
            return UNKNOWN
        case _ if function is id or function is callable:
            return UNKNOWN
        case [Number()] if function is type and not frame.f_globals.get("__name__", "").startswith(
            "trainref."
        ):
            raise CaptureError(
                "the captured code asks for the type() of a free size; use isinstance(size, int)"
            )
        case [value] if function is type:
            around.kind(value)
            return UNKNOWN if value is UNKNOWN else type(value)
        case [value] if function is len:
            return around.length(value)
        case [] if function is globals:
            return around.add(frame.f_globals, "globals()")
        case [] if function is locals or function is vars:
            escape(*frame.f_locals.values())
            return UNKNOWN
        case [holder] if function is dir:
            return around.every_attribute(holder)
        case [str(module)] if function is __import__:
            return sys.modules.get(module.partition(".")[0], UNKNOWN)
        case [holder] if function is vars:
            return around.attribute(holder, "__dict__")
        case [holder, attribute, *default] if function is getattr or function is hasattr:
            if not isinstance(attribute, str):
                escape(*default)
                return around.every_attribute(holder)
            found = around.attribute(holder, attribute, may_be_absent=function is hasattr or bool(default))
            if found is ABSENT and default:
                return default[0]
            escape(*default)
            return UNKNOWN if function is hasattr and not isinstance(found, Call) else found
        case [holder, attribute, *value] if function is setattr or function is delattr:
            escape(*value)
            return _set(holder, attribute, around)
        case [*paths] if function is attrgetter:
            around.any_path(*paths)
            return UNKNOWN
        case [value] if function is str and type(value) in (int, str):
            return str(value)

    match name, rest:
        case "get", [key, *default] if isinstance(owner, dict) and is_key(key):
            found = around.entry(owner, key)
            return found if found is not ABSENT else default[0] if default else None
        case "get", [*default] if isinstance(owner, ContextVar):
            escape(*default, around.result_of(owner, partial(_value_of, owner)))
            return UNKNOWN
        case "locked", [] if is_bound:
            around.answer(getattr(type(owner), name), owner)
        case "append", [item] if type(owner) is list:
            escape(item)
            around.append(owner)
            return None
        case "format", _ if type(owner) is str and all(type(each) in (int, str) for each in rest):
            try:
                return owner.format(*rest)
            except (AttributeError, LookupError, TypeError, ValueError):
                return UNKNOWN
        case "format", _ if type(owner) is str:
            for field in re.findall(r"{[^{}:]*", owner):
                around.any_path(*re.findall(r"\.(\w+)", field))
        case "__setattr__" | "__delattr__", [attribute, *value]:
            escape(*value)
            return _set(owner, attribute, around)
        case "__getattribute__", [str(attribute)] if around.knows(owner):
            found = around.attribute(owner, attribute)
            escape(*(found.arguments if isinstance(found, Call) else [found]))
            return UNKNOWN
        case "__reduce_ex__" | "__getstate__" | "__getattribute__", _:  # copy and pickle
            around.every_attribute(owner)
    escape(function, *arguments)
    return UNKNOWN


def _set(holder: Any, attribute: Any, around: Surroundings) -> Any:
    if isinstance(attribute, str):
        around.set_attribute(holder, attribute)
    else:
        around.escape(around.attribute(holder, "__dict__"))
    return None


def _value_of(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT
