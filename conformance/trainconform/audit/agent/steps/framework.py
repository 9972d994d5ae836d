"""What the watcher needs to know about a framework.

Nothing calls a `state_dict()`, which may be the job's own code, draw random numbers or wait for other ranks.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

SAMPLE = 256
_RANK_VARIABLES = (
    "RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMI_RANK",
    "PMIX_RANK",
    "PADDLE_TRAINER_ID",
    "SLURM_PROCID",
)


class Framework(ABC):
    tensor: type
    module: type
    optimizer: type
    schedulers: tuple[type, ...]
    scalers: tuple[type, ...] = ()

    @abstractmethod
    def fingerprint(self, tensor: Any) -> Any:
        """A number if it has one element, else a digest. None if it cannot be read."""

    @abstractmethod
    def sample(self, tensor: Any) -> list[float]:
        """Some of its elements. Two tensors of one shape give the same ones."""

    @abstractmethod
    def address(self, tensor: Any) -> int:
        """The same for two tensors that are views of the same data."""

    @abstractmethod
    def is_zero(self, tensor: Any) -> bool: ...

    @abstractmethod
    def members(self, module: Any) -> Iterable[tuple[str, str, Any]]:
        """(role, name, tensor) for it and its submodules. A role is parameter, buffer or unsaved."""

    @abstractmethod
    def parameters(self, optimizer: Any) -> list[Any]: ...

    @abstractmethod
    def scaler_fields(self, scaler: Any) -> dict[str, Any]:
        """Its "scale" and its counters. Nothing if it is disabled."""

    @abstractmethod
    def rates(self, optimizer: Any) -> dict[str, Any]:
        """The learning rates and other settings."""

    @abstractmethod
    def slots(self, optimizer: Any, parameter: Any) -> dict[str, Any]:
        """The optimizer's state for that parameter."""

    @abstractmethod
    def generators(self) -> dict[str, tuple[str, int | None]]:
        """The framework's global generators by name, as `generators.state_of` describes one."""

    @abstractmethod
    def records_gradients(self) -> bool: ...

    def on_backward(self, output: Any, reached: list[bool]) -> None:
        """Append to `reached` if a backward pass goes through this output of a module."""
        reached.append(True)

    def rank(self) -> int:
        return next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)
