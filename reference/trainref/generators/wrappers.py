"""One interface to seed, save and restore the generators of `random`, NumPy and PyTorch."""

import json
import pickle
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_global_stream: Any = np.random  # NumPy's stubs leave out get_bit_generator


class GeneratorWrapper(ABC):
    def __init__(self, native: Any) -> None:
        self.native = native

    @abstractmethod
    def seed(self, key: int) -> None: ...

    @abstractmethod
    def get_state(self) -> Any: ...

    @abstractmethod
    def set_state(self, state: Any) -> None: ...

    def pickled(self) -> bytes:
        """Return the state in a form that `==` can compare, which its arrays prevent."""
        return pickle.dumps(self.get_state())

    def set_pickled(self, state: bytes) -> None:
        self.set_state(pickle.loads(state))

    def dump(self) -> str:
        """Return the state as text, to compare or to save."""
        return json.dumps(
            self.get_state(), default=lambda part: part.tolist() if hasattr(part, "tolist") else str(part)
        )

    def load(self, text: str) -> None:
        self.set_state(json.loads(text))


class _PythonRandom(GeneratorWrapper):
    def seed(self, key: int) -> None:
        self.native.seed(key)

    def get_state(self) -> Any:
        return self.native.getstate()

    def set_state(self, state: Any) -> None:
        self.native.setstate(state)

    def load(self, text: str) -> None:
        self.set_state(tuple(tuple(part) if isinstance(part, list) else part for part in json.loads(text)))


class _BitGenerator(GeneratorWrapper):
    def seed(self, key: int) -> None:
        self.native.state = type(self.native)(key).state

    def get_state(self) -> Any:
        return self.native.state

    def set_state(self, state: Any) -> None:
        self.native.state = state


class _RandomState(GeneratorWrapper):
    """Its state is that of its bit generator, plus a cached normal draw."""

    def seed(self, key: int) -> None:
        kind = type(self.native._bit_generator)
        if kind is np.random.MT19937:
            self.native.seed([key >> 32, key & 0xFFFFFFFF])  # ten times as fast
        else:
            self.set_state({**kind(key).state, "has_gauss": 0, "gauss": 0.0})

    def get_state(self) -> Any:
        state = self.native.get_state(legacy=False)
        if state["bit_generator"] == "MT19937":
            # set_state reads the words one by one, which is several times faster from a list.
            state["state"]["key"] = state["state"]["key"].tolist()
        return state

    def set_state(self, state: Any) -> None:
        self.native.set_state(state)


class _NumpyGlobal(_RandomState):
    def seed(self, key: int) -> None:
        self.native.seed(key >> 32)


class _SeedSequence(GeneratorWrapper):
    """Only `spawn` changes a SeedSequence, so seeding sets the number of its next child."""

    def seed(self, key: int) -> None:
        self.set_state({**self.get_state(), "n_children_spawned": key % 2**30})

    def get_state(self) -> Any:
        return self.native.state

    def set_state(self, state: Any) -> None:
        np.random.SeedSequence.__init__(self.native, **state)  # its attributes are read-only


class _TorchGenerator(GeneratorWrapper):
    """A `torch.Generator`, or any class with the same methods, such as Paddle's."""

    def seed(self, key: int) -> None:
        self.native.manual_seed(key)

    def get_state(self) -> Any:
        return self.native.get_state()

    def set_state(self, state: Any) -> None:
        self.native.set_state(state)

    def load(self, text: str) -> None:
        if hasattr(state := self.get_state(), "new_tensor"):
            self.set_state(state.new_tensor(json.loads(text)))


def cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=4096)(function)


@cached_by_class
def wrapper_for(cls: type) -> type[GeneratorWrapper] | None:
    if issubclass(cls, random.Random):
        return None if issubclass(cls, random.SystemRandom) else _PythonRandom
    if issubclass(cls, np.random.BitGenerator):
        return _BitGenerator
    if issubclass(cls, np.random.RandomState):
        return _RandomState
    if issubclass(cls, np.random.SeedSequence):
        return _SeedSequence
    is_torch_like = all(hasattr(cls, name) for name in ("manual_seed", "get_state", "set_state"))
    return _TorchGenerator if is_torch_like else None


_GLOBALS = _PythonRandom(random), _NumpyGlobal(np.random)


def global_generators() -> tuple[GeneratorWrapper, ...]:
    """Return the default generators of `random`, `numpy.random` and, if it is imported, PyTorch."""
    of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return _GLOBALS if of_torch is None else (*_GLOBALS, _TorchGenerator(of_torch))


def is_global(native: object) -> bool:
    of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    of_python = getattr(random.seed, "__self__", None)
    of_numpy = _global_stream.mtrand._rand, _global_stream.get_bit_generator()
    return any(native is each for each in (of_python, *of_numpy, of_torch))


@contextmanager
def restoring(generators: Iterable[GeneratorWrapper]) -> Iterator[None]:
    states = [(generator, generator.get_state()) for generator in generators]
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)
