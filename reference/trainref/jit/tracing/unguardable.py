"""What no guard can check: the clock, files, iterators, and the internal state of C objects."""

import datetime
import functools
import os
import random
import sys
import threading
import time
from collections.abc import Iterator
from types import BuiltinMethodType, FunctionType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

import numpy as np

from trainref.jit.tracing.attributes import python_method

# What these packages define in C has no state, or only state that is guarded.
_TRANSPARENT = {
    *("builtins", "collections", "functools", "operator", "types", "typing", "weakref", "array", "re"),
    *("datetime", "decimal", "_json", "_struct", "_thread", "_contextvars", "_random"),
    *("numpy", "cupy", "ml_dtypes", "trainref"),
}
# The rest of the standard library's functions in C only compute.
_SYSTEM_MODULES = {"time", "posix", "io", "_io", "select", "_socket"}
_REPEATABLE = (os.fspath, os.getpid, time.sleep)
_UNREPEATABLE = (
    *(datetime.datetime.now, datetime.datetime.utcnow, datetime.datetime.today, datetime.date.today),
    *(np.load, np.loadtxt, np.genfromtxt, np.fromfile, open, input, threading.Thread.start),
)
_SEEDED = (np.random.BitGenerator, np.random.SeedSequence, np.random.RandomState, random.Random)


def is_unguardable_function(value: Any) -> bool:
    if type(value) is BuiltinMethodType and isinstance(value.__self__, ModuleType):
        package = value.__self__.__name__.partition(".")[0]
        if package in _SYSTEM_MODULES:
            return value not in _REPEATABLE
        if package not in sys.stdlib_module_names and package not in _TRANSPARENT:
            return True
    if type(value) is FunctionType and _is_cupy_random(value):
        return True
    return any(type(value) is type(each) and value == each for each in _UNREPEATABLE)


def has_hidden_state(value: Any) -> bool:
    return value is not sys.stdout and value is not sys.stderr and _is_third_party_c(type(value))  # type: ignore[arg-type]


def is_random_source(value: Any) -> bool:
    """Whether each use takes a new value from it, as with an iterator."""
    if value is sys.stdout or value is sys.stderr:
        return False
    is_iterator = issubclass(type(value), Iterator) and not python_method(value, "__next__")
    return is_iterator or isinstance(value, random.SystemRandom) or _is_cupy_random(type(value))


def is_unseeded(function: Any, arguments: list[Any]) -> bool:
    is_class = isinstance(function, type) and issubclass(function, _SEEDED)
    return (is_class or function is np.random.default_rng) and all(each is None for each in arguments)


def _is_cupy_random(value: Any) -> bool:
    return str(value.__module__).startswith("cupy.random")


@functools.lru_cache(1024)
def _is_third_party_c(kind: type) -> bool:
    if kind.__name__ == "cython_function_or_method":
        return False
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__ if _is_written_in_c(base)}
    return not packages <= _TRANSPARENT


def _is_written_in_c(kind: type) -> bool:
    return any(
        isinstance(each, MethodDescriptorType | WrapperDescriptorType) and each.__objclass__ is kind
        for each in vars(kind).values()
    )
