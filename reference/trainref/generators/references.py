"""Lists what an object refers to, including the globals that its code uses, without running that code."""

import contextlib
import gc
import logging
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dis import opmap
from functools import partial
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from trainref.generators.wrappers import cached_by_class
from trainref.tensor import Tensor


class Opaque:
    """A base class for objects that the search skips."""


_LEAVES = (
    *(type(None), complex, bytes, bytearray, range, np.generic, np.dtype, Tensor, Opaque),
    *(CodeType, FrameType, MemberDescriptorType, GetSetDescriptorType, logging.Logger),
)
# These libraries are large, and draw only from the global generators and those that they are given.
_LIBRARIES = sys.stdlib_module_names | {
    *("trainref", "numpy", "scipy", "pandas", "pyarrow", "h5py", "PIL", "cv2", "sklearn"),
    *("torch", "paddle", "jax", "tensorflow", "cupy"),
}
_LOOKUPS_BY_STRING = {"getattr", "globals", "import_module", "__import__", "modules"}
_CONTAINERS: tuple[Any, ...] = (list, tuple, deque, set, frozenset)


class Holder(NamedTuple):
    """A live view of some of an object's references."""

    values: Callable[[], Collection[Any]]
    names: Callable[[], Iterable[Any]] | None = None  # None for a sequence
    can_change: bool = True
    is_container: bool = False  # a container may hold any number of dataset rows


@cached_by_class
def is_leaf(cls: type) -> bool:
    """Whether instances cannot hold a generator. A subclass of str or int, such as an Enum, can."""
    return cls in (bool, int, float, str) or issubclass(cls, _LEAVES)


def is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def holders_in(obj: Any) -> Iterator[Holder]:
    cls = type(obj)
    if cls is FunctionType:
        yield from _in_function(obj)
    elif issubclass(cls, type):
        yield from _in_class(obj)
    elif issubclass(cls, ModuleType):
        members = object.__getattribute__(obj, "__dict__")  # a lazy module would import itself
        if not is_library(members.get("__name__")):
            yield _named(members, [name for name in members if not name.startswith("__")])
    elif cls is BuiltinMethodType:
        if not isinstance(obj.__self__, ModuleType):
            yield _fixed(__self__=obj.__self__)
    elif issubclass(cls, np.random.Generator):
        yield _fixed(bit_generator=obj.bit_generator)
    elif issubclass(cls, np.random.BitGenerator):
        yield _fixed(seed_seq=obj.seed_seq)
    elif cls is ContextVar:
        yield Holder(lambda: [_or_none(obj.get)])
    elif cls is weakref.ref or cls is weakref.WeakMethod:
        yield _fixed(referent=obj())
    else:
        yield from _in_instance(obj, cls)


def _in_instance(obj: Any, cls: type) -> Iterator[Holder]:
    if issubclass(cls, dict):
        yield Holder(partial(dict.values, obj), partial(dict.keys, obj), is_container=True)
        # The keys may be transforms, with their probabilities.
        if type(next(iter(dict.keys(obj)), "")) not in (str, int):
            yield Holder(partial(dict.keys, obj), can_change=False, is_container=True)
    elif issubclass(cls, np.ndarray):
        if obj.dtype == object:
            yield Holder(np.asarray(obj).ravel, is_container=True)
    elif base := next((base for base in _CONTAINERS if issubclass(cls, base)), None):
        values = (lambda: obj) if cls is base else lambda: list(base.__iter__(obj))
        yield Holder(values, can_change=base not in (tuple, frozenset), is_container=True)
    elif cls.__module__ in ("builtins", "itertools") or cls.__name__ == "_lru_cache_wrapper":
        # Methods, iterators and caches, which have no names for what they hold.
        yield Holder(partial(gc.get_referents, obj), can_change=cls is GeneratorType)
        return
    if cls.__module__ == "builtins" or cls is np.ndarray:
        return
    with contextlib.suppress(AttributeError, TypeError):
        owner: Any = threading.local if issubclass(cls, threading.local) else object
        attributes = owner.__getattribute__(obj, "__dict__")
        yield Holder(attributes.values, attributes.keys)
    if slots := _slots(cls):
        yield Holder(
            lambda: [_or_none(slot.__get__, obj) for slot in slots], lambda: [slot.__name__ for slot in slots]
        )
    yield _fixed(__class__=cls)


def _in_class(cls: type) -> Iterator[Holder]:
    if not is_library(getattr(cls, "__module__", None)):
        members = vars(cls)
        yield Holder(members.values, members.keys)
        yield Holder(lambda: cls.__bases__, can_change=False)


def _in_function(function: FunctionType) -> Iterator[Holder]:
    code, cells = function.__code__, function.__closure__
    if cells:
        yield Holder(
            lambda: [_or_none(getattr, cell, "cell_contents") for cell in cells], lambda: code.co_freevars
        )
    yield _fixed(__defaults__=function.__defaults__, __kwdefaults__=function.__kwdefaults__)
    if is_library(function.__globals__.get("__name__")):
        return
    yield Holder(vars(function).values, vars(function).keys, can_change=function.__name__ in code.co_names)
    codes = [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
    names = list(dict.fromkeys(name for each in codes for name in each.co_names))
    if _LOOKUPS_BY_STRING.intersection(names):
        names += [text for each in codes for text in each.co_consts if isinstance(text, str)]
    operations = b"".join(each.co_code[::2] for each in codes)
    if opmap["STORE_GLOBAL"] in operations:
        yield _named(function.__globals__, [name for name in names if name not in function.__globals__])
    namespaces: list[Any] = [function.__globals__]
    if opmap["IMPORT_NAME"] in operations or _LOOKUPS_BY_STRING.intersection(names):
        package = function.__globals__.get("__package__")
        wanted = [name for name in [*names, *(f"{package}.{name}" for name in names)] if not is_library(name)]
        namespaces.append({name: sys.modules[name] for name in wanted if name in sys.modules})
        # A module that is imported later is searched in full.
        yield _named(sys.modules, [name for name in wanted if name not in sys.modules])
    for namespace in namespaces:
        used = names if "__name__" in namespace else list(namespace)
        modules = {name: each for name in used if issubclass(type(each := namespace.get(name)), ModuleType)}
        for module in map(vars, modules.values()):
            if not is_library(module.get("__name__")) and not any(module is each for each in namespaces):
                namespaces.append(module)
        if others := [name for name in used if name in namespace and name not in modules]:
            yield _named(namespace, others)


def _named(namespace: dict[str, Any], names: Sequence[str]) -> Holder:
    has_variables = any(not issubclass(type(namespace.get(name)), FunctionType | type) for name in names)
    return Holder(lambda: list(map(namespace.get, names)), lambda: names, can_change=has_variables)


def _fixed(**references: object) -> Holder:
    return Holder(references.values, references.keys, can_change=False)


@cached_by_class
def _slots(cls: type) -> list[MemberDescriptorType]:
    members = (member for base in cls.__mro__ for member in vars(base).values())
    return [member for member in members if type(member) is MemberDescriptorType]


def _or_none(read: Callable[..., object], *arguments: object) -> object:
    """Read a slot, a context variable or a closure's cell, any of which may be unset."""
    try:
        return read(*arguments)
    except (AttributeError, LookupError, ValueError):
        return None
