"""Works out what a call to a C function reads, since the tracer cannot follow it."""

import re
import sys
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from types import BuiltinMethodType, FrameType, MethodWrapperType, WrapperDescriptorType
from typing import Any

from trainref.jit.tracing.external_objects import UNKNOWN
from trainref.jit.tracing.guard_builder import GuardBuilder, PendingCall, is_key
from trainref.jit.tracing.guards import ABSENT
from trainref.tensor.capturing import CaptureError
from trainref.tensor.sym_int import SymInt


def result_of(
    function: Any, arguments: list[Any], frame: FrameType, builder: GuardBuilder, is_own: bool
) -> Any:
    """The result, UNKNOWN or a `PendingCall`. The arguments are all positional."""
    escape = builder.escape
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
            builder.kind(value)
            return UNKNOWN
        case _ if function is id or function is callable:
            return UNKNOWN
        case [SymInt()] if function is type and not is_own:
            raise CaptureError("the captured code calls type() on a dynamic size; use isinstance(size, int)")
        case [value] if function is type:
            builder.kind(value)
            return UNKNOWN if value is UNKNOWN else type(value)
        case [value] if function is len:
            return builder.length(value)
        case [] if function is globals:
            return builder.add(frame.f_globals, "globals()")
        case [] if function is locals or function is vars:
            escape(*frame.f_locals.values())
            return UNKNOWN
        case [holder] if function is dir:
            return builder.every_attribute(holder)
        case [str(module)] if function is __import__:
            return sys.modules.get(module.partition(".")[0], UNKNOWN)
        case [holder] if function is vars:
            return builder.attribute(holder, "__dict__")
        case [holder, attribute, *default] if function is getattr or function is hasattr:
            if not isinstance(attribute, str):
                escape(*default)
                return builder.every_attribute(holder)
            found = builder.attribute(holder, attribute, may_be_absent=function is hasattr or bool(default))
            if found is ABSENT and default:
                return default[0]
            escape(*default)
            return UNKNOWN if function is hasattr and not isinstance(found, PendingCall) else found
        case [holder, attribute, *value] if function is setattr or function is delattr:
            escape(*value)
            return _set(holder, attribute, builder)
        case [*paths] if function is attrgetter:
            builder.any_path(*paths)
            return UNKNOWN
        case [value] if function is str and type(value) in (int, str):
            return str(value)

    match name, rest:
        case "get", [key, *default] if isinstance(owner, dict) and is_key(key):
            found = builder.entry(owner, key)
            return found if found is not ABSENT else default[0] if default else None
        case "get", [*default] if isinstance(owner, ContextVar):
            escape(*default, builder.result_of(owner, partial(_value_of, owner)))
            return UNKNOWN
        case "locked", [] if is_bound:
            builder.answer(getattr(type(owner), name), owner)
        case "append", [item] if type(owner) is list:
            escape(item)
            builder.append(owner)
            return None
        case "format", _ if type(owner) is str and all(type(each) in (int, str) for each in rest):
            try:
                return owner.format(*rest)
            except (AttributeError, LookupError, TypeError, ValueError):
                return UNKNOWN
        case "format", _ if type(owner) is str:
            for field in re.findall(r"{[^{}:]*", owner):
                builder.any_path(*re.findall(r"\.(\w+)", field))
        case "__setattr__" | "__delattr__", [attribute, *value]:
            escape(*value)
            return _set(owner, attribute, builder)
        case "__getattribute__", [str(attribute)] if builder.is_external(owner):
            found = builder.attribute(owner, attribute)
            escape(*(found.arguments if isinstance(found, PendingCall) else [found]))
            return UNKNOWN
        case "__reduce_ex__" | "__getstate__" | "__getattribute__", _:  # copy and pickle
            builder.every_attribute(owner)
    escape(function, *arguments)
    return UNKNOWN


def _set(holder: Any, attribute: Any, builder: GuardBuilder) -> Any:
    if isinstance(attribute, str):
        builder.set_attribute(holder, attribute)
    else:
        builder.escape(builder.attribute(holder, "__dict__"))
    return None


def _value_of(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT
