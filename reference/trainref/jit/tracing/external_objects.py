"""The external objects of a capture: those that existed before it, and that its code has reached."""

from types import BuiltinMethodType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any

import numpy as np

from trainref.jit.tracing import attributes
from trainref.jit.tracing.attributes import of_class
from trainref.jit.tracing.guards import ABSENT
from trainref.static.symbol import Symbol
from trainref.tensor import Tensor

# A value that could not be worked out.
UNKNOWN: Any = object()

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
BOUND = (MethodType, BuiltinMethodType, MethodWrapperType)


def is_constant(value: Any) -> bool:
    return (
        type(value) in PLAIN
        or value is ABSENT
        or value is UNKNOWN
        or (isinstance(value, np.generic | np.dtype) and not isinstance(value, np.void))
    )


class ExternalObjects:
    """Each is named by the path that first led to it. Modules and classes are always external."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        # These hold each object too, so that no other takes its id.
        self._objects: dict[int, tuple[Any, str]] = {}
        self._registered: dict[int, Any] = {}
        self._functions: dict[int, list[FunctionType]] = {}

    def add(self, value: Any, name: str) -> Any:
        if isinstance(value, BOUND):
            owner = value.__self__
            self.add(getattr(value, "__func__", None), name)
            self.add(owner, f"{name}.__self__" if "." in name else type(owner).__name__)
        elif not (is_constant(value) or id(value) in self._objects or isinstance(value, Symbol)):
            self._objects[id(value)] = value, name
            self._register(value)
            if isinstance(value, Tensor):
                self.tensors.append(value)
        return value

    def is_external(self, value: Any) -> bool:
        if issubclass(type(value), ModuleType | type):
            self.add(value, getattr(value, "__name__", "a module"))
        return id(value) in self._objects

    def name_of(self, value: Any) -> str:
        return self._objects[id(value)][1]

    def functions_with(self, code: CodeType) -> list[FunctionType]:
        return self._functions.get(id(code), [])

    def _register(self, value: Any) -> None:
        """Note the functions that a use of the value may run. A frame tells its code, but not its closure."""
        if id(value) in self._registered:
            return
        self._registered[id(value)] = value
        if isinstance(value, FunctionType):
            self._functions.setdefault(id(value.__code__), []).append(value)
        if isinstance(value, type):
            members = (each for base in value.__mro__ for each in vars(base).values())
            below = [each for each in members if of_class(type(each), "__get__") is not ABSENT]
        elif isinstance(value, property):
            below = [value.fget, value.fset]
        elif isinstance(value, staticmethod | classmethod | MethodType):
            below = [value.__func__]
        else:
            below = [type(value), attributes.own_attributes(value).get("__wrapped__")]
        for each in below:
            self._register(each)
