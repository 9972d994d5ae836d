"""The first values of parameters. An initializer is called with a shape and a dtype, and returns a tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from trainref.device import DType, current_device
from trainref.tensor import Tensor, creation

__all__ = ["Assign", "Constant", "Normal", "Uniform", "XavierUniform"]

Initializer: TypeAlias = Callable[[Sequence[int], DType], Tensor]


@dataclass(frozen=True)
class Constant:
    """One value everywhere."""

    value: float = 0.0

    def __call__(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return creation.full(shape, self.value, dtype)


@dataclass(frozen=True)
class Assign:
    """A copy of the given values."""

    value: Any

    def __call__(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return creation.to_tensor(self.value, dtype, current_device().place)


@dataclass(frozen=True)
class Normal:
    """Draws from a normal distribution."""

    mean: float = 0.0
    std: float = 1.0

    def __call__(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return creation.randn(shape, dtype) * self.std + self.mean


@dataclass(frozen=True)
class Uniform:
    """Draws between `low` and `high`."""

    low: float = -1.0
    high: float = 1.0

    def __call__(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return creation.rand(shape, dtype) * (self.high - self.low) + self.low


@dataclass(frozen=True)
class XavierUniform:
    """Uniform draws with variance 2 / (fan in + fan out)."""

    def __call__(self, shape: Sequence[int], dtype: DType) -> Tensor:
        fans = (shape[0] + shape[1]) * math.prod(shape[2:]) if len(shape) >= 2 else 2 * math.prod(shape)
        limit = math.sqrt(6 / max(fans, 1))
        return Uniform(-limit, limit)(shape, dtype)
