"""`report` records a named value of the current step, from anywhere in the code that the step runs."""

import numbers
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from trainref.device import is_gpu_array, to_host
from trainref.tensor import Tensor, capturing

Observation = dict[str, Any]

target: ContextVar[Observation | None] = ContextVar("trainref.observation", default=None)


def report(name: str, value: Any) -> None:
    """Put `value` in `trainer.observation`. Outside a trainer or an evaluator this does nothing.

    A tensor may be reported as it is: it is read only when an extension needs its value.
    """
    if not isinstance(name, str):
        raise TypeError(f"a reported value's name must be a string, found {type(name).__name__}")
    if capturing.defer(report, name, value):
        return
    capturing.refuse("report()")
    observation = target.get()
    if observation is not None:
        observation[name] = value


@contextmanager
def collecting() -> Iterator[Observation]:
    """Collect what the block reports in a new observation, instead of the enclosing one."""
    observation: Observation = {}
    token = target.set(observation)
    try:
        yield observation
    finally:
        target.reset(token)


def as_number(value: Any) -> int | float | None:
    """The Python number for a number or a one-element tensor or array, and None for anything else."""
    if isinstance(value, int | float):
        return float(value) if isinstance(value, float) else value
    if isinstance(value, Tensor):
        value = value.array
    if getattr(value, "size", None) == 1 and hasattr(value, "dtype"):
        value = (value if isinstance(value, np.generic) else to_host(value)).item()
    if isinstance(value, numbers.Integral):
        return int(value)
    return float(value) if isinstance(value, numbers.Real) else None


def numbers_in(observation: Mapping[str, Any]) -> dict[str, int | float]:
    """The reported values that are single numbers."""
    return {name: number for name, value in observation.items() if (number := as_number(value)) is not None}


def lazy_numbers_in(observation: Mapping[str, Any]) -> dict[str, Any]:
    """Like `numbers_in`, but a number on a GPU stays there, because a read would make the host wait."""
    return {name: lazy for name, value in observation.items() if (lazy := _lazy_number(value)) is not None}


def _lazy_number(value: Any) -> Any:
    array = value.array if isinstance(value, Tensor) else value
    if not is_gpu_array(array):
        return as_number(array)
    return array.reshape(()) if array.size == 1 and array.dtype.kind != "c" else None


class RunningMeans:
    """Weighted means of reported numbers, by name. Those on a GPU are summed there, to the same bits."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}
        self.weights: dict[str, float] = {}

    def add(self, observation: Mapping[str, Any], weight: float = 1) -> None:
        for name, number in lazy_numbers_in(observation).items():
            term = number.astype(np.float64) if is_gpu_array(number) else number
            self.sums[name] = self.sums.get(name, 0.0) + (term if weight == 1 else term * weight)
            self.weights[name] = self.weights.get(name, 0) + weight

    def lazy_result(self) -> dict[str, float | Tensor]:
        means = {name: total / self.weights[name] for name, total in self.sums.items()}
        return {name: Tensor(mean) if is_gpu_array(mean) else mean for name, mean in means.items()}

    def result(self) -> dict[str, float]:
        return numbers_in(self.lazy_result())
