"""Builds a guard for each value that captured code reads from an external object.

An object is *external* if it existed before the capture. The capture created all others, which need no guard.
An external object *escapes* when it goes where its use cannot be followed, such as into a C function. All
content of an escaped container or array is guarded. For other escaped objects, an attribute is guarded once
the code reads that attribute from an UNKNOWN value.
"""

import array
import functools
import inspect
import random
import re
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from gc import get_referents
from operator import attrgetter, contains
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from trainref.generators.wrappers import wrapper_for
from trainref.jit.tracing import attributes, unguardable
from trainref.jit.tracing.attributes import of_class, python_method
from trainref.jit.tracing.external_objects import BOUND, PLAIN, UNKNOWN, ExternalObjects, is_constant
from trainref.jit.tracing.guards import ABSENT, Contents, Guard, bits_of, is_array, is_same, put_bits
from trainref.nn import Layer
from trainref.static.symbol import Symbol
from trainref.tensor import Tensor

# The id of an object, what is asked of it, and for some an attribute's name or an item's key.
_Key = tuple[Hashable, ...]

_MUTABLE = (dict, list, set, deque)
# C types that only wrap other objects.
_WRAPPERS: tuple[type, ...] = (
    partial,
    MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
_READERS = (getattr, hasattr, vars, inspect.getattr_static, inspect.getmembers)
_NUMPY_FUNCTIONS = (np.ufunc, type(np.concatenate))
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_LRU_CACHE = type(functools.cache(len))
# The capture has a check of its own for these.
_GLOBAL_GENERATORS = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]


class PendingCall(NamedTuple):
    """Stands for a value that this Python function is about to compute."""

    function: FunctionType
    arguments: tuple[Any, ...]


class AppendedList(NamedTuple):
    """A list that the code has appended to, and has not read."""

    target: list[Any]
    before: Contents


class GuardBuilder(ExternalObjects):
    def __init__(self) -> None:
        super().__init__()
        self.guards: dict[_Key, Guard] = {}
        # The names of what the code used that no guard can check. A random source gives a new value each
        # time.
        self.unguarded: list[str] = []
        self.random_sources: list[str] = []
        self.appended: dict[int, AppendedList] = {}
        # The attributes that deferred calls would have changed by now, and the uses of them.
        self.stale: set[tuple[type, str]] = set()
        self.stale_reads: list[str] = []
        # The tensors whose `stop_gradient` the code has set, each with its first value.
        self.set_flags: dict[Tensor, bool] = {}
        self._escaped: dict[int, Any] = {}
        self._partly_read: set[int] = set()
        self._escaped_objects: list[Any] = []
        self._requested_names: dict[str, bool] = {}
        self._is_any_name_requested = False

    # Reads and writes that were followed

    def attribute(self, holder: Any, name: str, may_be_absent: bool = False) -> Any:
        """The value, UNKNOWN or a `PendingCall`."""
        for kind, changed in self.stale:
            if name == changed and (holder is UNKNOWN or issubclass(type(holder), kind)):
                self.stale_reads.append(f"{kind.__name__}.{name}")
        if isinstance(holder, Tensor) and name not in ("grad", "name") and hasattr(Tensor, name):
            # A program checks its tensors' shapes and flags itself.
            getter = getattr(of_class(type(holder), name), "fget", None)
            return PendingCall(getter, (holder,)) if isinstance(getter, FunctionType) else UNKNOWN
        if type(holder) in PLAIN:
            return getattr(holder, name, UNKNOWN)
        if not self.is_external(holder):
            if holder is UNKNOWN:
                self.any_attribute(name, may_be_absent)
            return UNKNOWN
        key, path = (id(holder), "attribute", name), f"{self.name_of(holder)}.{name}"
        if name == "spawn" and type(holder).__module__.startswith("numpy.random"):
            self.random_sources.append(path)  # the count of children is no part of a generator's state
        stored = attributes.stored_attribute(holder, name)
        if (computing := _computing(holder, name, stored)) is not None:
            self._read(key, path, partial(attributes.stored_attribute, holder, name))
            return self._computed(holder, name, stored, computing)
        read = partial(getattr, holder, name, ABSENT)
        try:
            value, again = read(), read()
        except Exception:  # the code is about to get the same
            return UNKNOWN
        if isinstance(value, BuiltinMethodType | MethodWrapperType) and value is not again:
            return value
        if isinstance(value, MappingProxyType) and name == "__dict__":
            return self.every_attribute(holder)
        if not (isinstance(value, MethodType) or is_same(value, again)):  # such as an array's T
            self.escape(holder)
            return UNKNOWN
        return self._read(key, path, read, by_equality=isinstance(value, MethodType))

    def _computed(self, holder: Any, name: str, stored: Any, computing: Any) -> Any:
        if isinstance(computing, FunctionType):
            if python_method(holder, "__getattribute__"):
                self.escape(stored)
            return PendingCall(computing, (holder, stored))
        if isinstance(holder, dict) and computing in (dict.__getitem__, dict.get):
            return self.item(holder, name)
        self.escape(holder, computing)
        return UNKNOWN

    def set_attribute(self, holder: Any, name: str) -> None:
        if isinstance(holder, Tensor) and name != "grad" and (hasattr(Tensor, name) or name == "trainable"):
            if name in ("stop_gradient", "trainable") and self.is_external(holder):
                self.set_flags.setdefault(holder, holder.stop_gradient)
            return
        if self.is_external(holder):
            self.attribute(holder, name)  # so that a read after the write finds the first value guarded
            # A step that starts with `train()` changes the flag only after an evaluation.
            is_variable = isinstance(holder, Layer) and name != "training"
            self._guard(
                (id(holder), "set", name),
                f"{self.name_of(holder)}.{name}",
                partial(attributes.own_attribute, holder, name),
                restore=partial(attributes.put_attribute, holder, name),
            ).is_variable = is_variable
            if isinstance(holder, dict):
                self.set_item(holder, name)
        elif holder is UNKNOWN:
            for each in list(self._escaped_objects):
                self.set_attribute(each, name)

    def item(self, holder: Any, key: Any) -> Any:
        """The value, UNKNOWN or a `PendingCall`."""
        if (method := python_method(holder, "__getitem__")) is not None:
            return PendingCall(method, (holder, key))
        if isinstance(holder, dict) and is_key(key):
            value = self.entry(holder, key)
            if value is ABSENT and of_class(type(holder), "__missing__") is not ABSENT:
                self.set_item(holder, key)
                self.escape(getattr(holder, "default_factory", None))
            return UNKNOWN if value is ABSENT else value
        if isinstance(holder, list | tuple) and issubclass(type(key), int | np.integer):
            read = partial(of_class(type(holder), "__getitem__"), holder, key)
            try:
                return self._part(holder, ("item", key), f"[{key}]", read)
            except IndexError:
                self.length(holder)
                return UNKNOWN
        if (
            self.is_external(holder)
            and is_array(holder)
            and _is_basic_index(key)
            and not holder.dtype.hasobject
        ):
            return self._array_part(holder, key)
        self.escape(holder, key)
        return UNKNOWN

    def _array_part(self, holder: Any, key: Any) -> Any:
        try:
            part = holder[key]
        except (IndexError, TypeError, ValueError):
            self.escape(holder)
            return UNKNOWN
        path = f"{self.name_of(holder)}[{key}]"
        # With an ellipsis, the part is a view even if it is one number, so a change can be taken back.
        parts = key if isinstance(key, tuple) else (key,)
        as_view = parts if any(each is ... for each in parts) else (*parts, ...)
        read, restore = partial(bits_of, holder, as_view), partial(put_bits, holder[as_view])
        self._guard((id(holder), "part", repr(key)), path, read, by_equality=True, restore=restore)
        return part if isinstance(part, np.generic) else UNKNOWN

    def entry(self, holder: dict[Any, Any], key: Any, name: str = "") -> Any:
        """A dict's value, or ABSENT."""
        read = partial(dict.get, holder, key, ABSENT)
        if name:
            return self._read((id(holder), "item", key), name, read)
        return self._part(holder, ("item", key), f"[{_shown(key)}]", read)

    def set_item(self, holder: Any, key: Any) -> None:
        if not (isinstance(holder, dict) and is_key(key)):
            self.escape(holder, key)
        elif self.is_external(holder) and id(holder) not in self._escaped:
            self.set_entry(holder, key, f"{self.name_of(holder)}[{_shown(key)}]")

    def set_entry(self, holder: dict[Any, Any], key: Any, name: str) -> Guard:
        def restore(value: Any) -> None:
            if value is ABSENT:
                del holder[key]
            else:
                holder[key] = value

        self.entry(holder, key, name)
        read = partial(dict.get, holder, key, ABSENT)
        return self._guard((id(holder), "set item", key), name, read, restore=restore)

    def length(self, holder: Any) -> Any:
        is_sized = isinstance(holder, (*_MUTABLE, tuple)) or (is_array(holder) and holder.ndim)
        if is_sized and not python_method(holder, "__len__"):
            return self._part(holder, "length", "'s length", partial(len, holder), by_equality=True)
        self.escape(holder)
        return UNKNOWN

    def membership(self, holder: Any, key: Any) -> None:
        if isinstance(holder, dict | set) and is_key(key) and not python_method(holder, "__contains__"):
            self._part(holder, ("has", key), f"[{_shown(key)}]", partial(contains, holder, key))
        else:
            self.escape(holder, key)

    def append(self, target: list[Any]) -> None:
        if id(target) in self._partly_read:
            self.escape(target)
        elif self.is_external(target) and id(target) not in self._escaped and id(target) not in self.appended:
            self.appended[id(target)] = AppendedList(target, Contents(target))

    def result_of(self, holder: Any, read: Callable[[], Any]) -> Any:
        """Guard the result of a C method that takes no arguments and has no side effects."""
        return self._part(holder, "result", "'s value", read)

    def kind(self, value: Any) -> None:
        """Guard the value's type."""
        if self.is_external(value) and not isinstance(value, Tensor):
            self._read((id(value), "class"), f"type({self.name_of(value)})", partial(type, value))

    def answer(self, method: Callable[..., Any], holder: Any, *arguments: Any) -> None:
        """Guard the result of a method that has no side effects, and whose code is not followed."""
        if self.is_external(holder) and all(map(is_key, arguments)):
            name = f"{self.name_of(holder)}.{method.__name__}()"
            self._read((id(holder), name, *arguments), name, partial(method, holder, *arguments))

    def members(self, layer: Layer) -> None:
        """The code lists a layer's tensors or sublayers, which is no read of its other attributes."""
        if self.is_external(layer):
            path = self.name_of(layer)
            self._guard((id(layer), "members"), path, lambda: Contents(_members(layer)), by_equality=True)
            self.escape(*(self.add(each, f"{path}.{name}") for name, each in _members(layer).items()))

    def closure(self, function: FunctionType) -> None:
        """The function runs, with its own code, defaults and closure."""
        title = function.__qualname__
        self._read((id(function), "code"), title, partial(getattr, function, "__code__"))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                found = self._read((id(function), name), f"{title}.{name}", partial(getattr, function, name))
                for key in found if isinstance(found, dict) else range(len(found)):
                    self.item(found, key)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                is_empty = attributes.content_of(cell) is ABSENT
                read = partial(attributes.content_of if is_empty else attrgetter("cell_contents"), cell)
                self._read((id(cell), "cell"), name, read)

    def set_variable(self, name: str) -> None:
        """The code assigns to a variable of an enclosing function."""
        for function in (each for functions in self._functions.values() for each in functions):
            for free, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if free == name and (guard := self.guards.get((id(cell), "cell"))):
                    guard.restore = partial(attributes.put_attribute, cell, "cell_contents")
                    guard.is_variable = True

    def _part(
        self, holder: Any, key: Hashable, suffix: str, read: Callable[[], Any], by_equality: bool = False
    ) -> Any:
        if id(holder) in self.appended:
            self.escape(holder)
        if not self.is_external(holder) or id(holder) in self._escaped:
            return read()
        self._partly_read.add(id(holder))
        name = re.sub(r"\.__dict__\['(\w+)'\]$", r".\1", self.name_of(holder) + suffix)
        if isinstance(holder, tuple):
            return self.add(read(), name)
        parts = key if type(key) is tuple else (key,)
        return self._read((id(holder), *parts), name, read, by_equality)

    def _read(self, key: _Key, name: str, read: Callable[[], Any], by_equality: bool = False) -> Any:
        value = read()
        # A value that the code stored there itself is not external.
        if self._guard(key, name, read, by_equality).value is value or by_equality:
            self.add(value, name)
        return value

    def _guard(
        self,
        key: _Key,
        name: str,
        read: Callable[[], Any],
        by_equality: bool = False,
        restore: Callable[[Any], object] | None = None,
    ) -> Guard:
        if key not in self.guards:
            self.guards[key] = Guard(name, read, read(), by_equality, restore)
        return self.guards[key]

    # Uses that cannot be followed

    def escape(self, *values: Any) -> None:
        pending = [*values]
        for value in values:
            # Only as a call's *args and **kwargs can a new container hold what has not escaped yet.
            if type(value) in (tuple, dict) and id(value) not in self._objects:
                pending += value.values() if isinstance(value, dict) else value
        while pending:
            value = pending.pop()
            if is_constant(value) or id(value) in self._escaped:
                continue
            if unguardable.is_unguardable_function(value):
                self.unguarded.append(f"{value.__name__}()")
            if any(value is each for each in _READERS):
                self.any_attribute(UNKNOWN)
            elif isinstance(value, BOUND):
                if not isinstance(value.__self__, ModuleType):
                    pending.append(value.__self__)
            elif self.is_external(value):
                self._escaped[id(value)] = value
                pending += self._guard_all(value, self.name_of(value))

    def _guard_all(self, value: Any, name: str) -> list[Any]:
        """Guard all of the value's content, and return the objects that escape with it."""
        key, inside = (id(value), "whole"), []
        if isinstance(value, _MUTABLE):
            read = partial(Contents, value)
            guard = self._guard(key, name, read, True, lambda items: items.put_in(value))
            if id(value) in self.appended:
                guard.value = self.appended.pop(id(value)).before
            inside = self._add_items(value, guard.value, name)
        elif isinstance(value, tuple | frozenset):
            inside = self._add_items(value, Contents(value), name)
        elif is_array(value):
            self._guard(key, name, partial(bits_of, value), True, partial(put_bits, value))
            inside = self._add_items(value, Contents(value.ravel()), name) if value.dtype.hasobject else []
        elif isinstance(value, bytearray | memoryview | array.array | np.void):
            self._guard(key, name, partial(bytes, value), True, partial(_put_bytes, value))
        elif any(value is each for each in _GLOBAL_GENERATORS):
            return []
        elif unguardable.is_random_source(value):
            self.random_sources.append(name)
        elif isinstance(value, _GENERATORS):
            native = value.bit_generator if isinstance(value, np.random.Generator) else value
            generator = wrapper_for(type(native))(native)  # type: ignore[misc]
            self._guard((id(value), "generator"), name, generator.pickled, True, generator.set_pickled)
        elif isinstance(value, attrgetter):
            self.any_path(*value.__reduce__()[1])
        elif isinstance(value, _WRAPPERS):
            inside = [self.add(each, name) for each in get_referents(value)]
        elif isinstance(value, weakref.ref):
            inside = [self.add(value(), f"{name}()")]
        elif unguardable.has_hidden_state(value):
            self.unguarded.append(name)
        if _is_read_unseen(value) and isinstance(own := attributes.own_attributes(value), dict):
            inside.append(self.add(own, f"vars({name})"))
        if not is_array(value) and type(value) not in (*_MUTABLE, tuple, FunctionType):
            self._escaped_objects.append(value)
            if self._is_any_name_requested and not isinstance(value, ModuleType | type):
                self.every_attribute(value)
            for each, may_be_absent in list(self._requested_names.items()):
                self._guard_escaped_attribute(value, each, may_be_absent)
        return inside

    def _add_items(self, container: Any, items: Contents, name: str) -> list[Any]:
        if isinstance(container, dict):
            pairs = items.pairs()
            named = [*pairs.items(), *zip(pairs, pairs, strict=True)]
        else:
            named = list(enumerate(items.items))
        return [self.add(item, f"{name}[{_shown(key)}]") for key, item in named if not is_constant(item)]

    def cached_results(self, function: Any, arguments: list[Any]) -> None:
        """What `functools.lru_cache` keeps, such as settings, may be changed by whoever else gets it."""
        if isinstance(function, _LRU_CACHE) and self.is_external(function):
            name, results = f"{getattr(function, '__name__', 'a function')}()", _results_in(function)
            self.escape(*(self.add(each, name) for each in results if not is_array(each)))
            if any(isinstance(each, Symbol) for each in results):
                self.unguarded.append(name)  # until the next capture, which finds an ordinary tensor there
            elif results and all(map(is_key, arguments)):  # the cache may be cleared
                key = id(function), "call", *arguments
                with suppress(Exception):  # the code has got the same
                    self.escape(self._read(key, name, partial(function, *arguments)))

    def any_attribute(self, name: Any, may_be_absent: bool = False) -> None:
        """The code asks an object that may have escaped for this attribute, or for an UNKNOWN one."""
        if not isinstance(name, str) or name == "__dict__":
            if not self._is_any_name_requested:
                self._is_any_name_requested = True
                for each in list(self._escaped_objects):
                    if not isinstance(each, ModuleType | type):
                        self.every_attribute(each)
        elif self._requested_names.get(name, -1) < may_be_absent:
            self._requested_names[name] = may_be_absent
            for each in list(self._escaped_objects):
                self._guard_escaped_attribute(each, name, may_be_absent)

    def any_path(self, *paths: Any) -> None:
        for path in paths:
            for name in path.split(".") if isinstance(path, str) else [UNKNOWN]:
                self.any_attribute(name)

    def every_attribute(self, holder: Any) -> Any:
        key = id(holder), "names"
        if holder is UNKNOWN:
            self.any_attribute(UNKNOWN)
        elif self.is_external(holder) and key not in self.guards and not _is_internal(holder):
            self._guard(key, self.name_of(holder), lambda: list(attributes.own_attributes(holder)), True)
            for name in attributes.attribute_names(holder):
                if name in attributes.own_attributes(holder) or not python_method(holder, name):
                    self._guard_escaped_attribute(holder, name, may_be_absent=False)
        return UNKNOWN

    def _guard_escaped_attribute(self, holder: Any, name: str, may_be_absent: bool) -> None:
        if may_be_absent or attributes.stored_attribute(holder, name) is not ABSENT:
            self.escape(self.attribute(holder, name))


def _is_read_unseen(value: Any) -> bool:
    """Whether its own methods read its attributes without being followed, as a masked array's do."""
    is_numpys = str(type(value).__module__).startswith("numpy") and not isinstance(value, _NUMPY_FUNCTIONS)
    return is_numpys or isinstance(value, SimpleNamespace)


def _is_internal(value: Any) -> bool:
    """Its attributes change at each step, and no model computes with them."""
    module = type(value).__module__
    return isinstance(value, Tensor) or module.startswith(("trainref.jit.static", "trainref.static"))


def _computing(holder: Any, name: str, stored: Any) -> Any:
    """The function that Python calls to get this attribute, if it does not just look it up."""
    if hook := python_method(holder, "__getattribute__"):
        return hook
    if stored is ABSENT:
        fallback = of_class(type(holder), "__getattr__")
        if isinstance(holder, ModuleType):
            fallback = vars(holder).get("__getattr__", fallback)
        return None if fallback is ABSENT else fallback
    if not isinstance(holder, type) and stored is not of_class(type(holder), name):
        return None
    return stored.fget if isinstance(stored, property) else python_method(stored, "__get__")


def is_key(key: Any) -> bool:
    """Whether a lookup with it runs no code of the user's."""
    if type(key) is tuple:
        return all(map(is_key, key))
    if key is UNKNOWN or isinstance(key, slice | Tensor | weakref.ref | memoryview):
        return False
    method = of_class(type(key), "__hash__")
    return method is not None and getattr(method, "__module__", "enum") == "enum"


def _is_basic_index(key: Any) -> bool:
    if type(key) in (tuple, slice):
        return all(map(_is_basic_index, key if isinstance(key, tuple) else (key.start, key.stop, key.step)))
    return key is None or key is ... or type(key) is int or isinstance(key, np.integer)


def _shown(key: Any) -> str:
    return repr(key) if is_constant(key) or (type(key) is tuple and all(map(is_constant, key))) else "..."


def _members(layer: Layer) -> dict[str, Any]:
    return {name: each for name, each in vars(layer).items() if isinstance(each, Tensor | Layer)}


def _put_bytes(buffer: Any, content: bytes) -> None:
    view = memoryview(buffer).cast("B")
    if len(view) == len(content):
        view[:] = content


def _results_in(function: Any) -> list[Any]:
    """A cache without a limit is one dict. One with a limit refers to each result, and to a dict of links."""
    held = [each for each in get_referents(function) if each is not vars(function) and not callable(each)]
    dicts = [each for each in held if type(each) is dict]
    if function.cache_info().maxsize is None:
        return [result for each in dicts for result in each.values()]
    links = [each for each in dicts if any("lru_list" in type(link).__name__ for link in each.values())]
    return [each for each in held if not any(each is index for index in links)]
