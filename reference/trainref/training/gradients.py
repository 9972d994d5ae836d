"""Gradients that are waiting for an optimizer step, in the form that a snapshot holds."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from trainref.device import CPU, device_of, is_half, to_host
from trainref.device.dtypes import float32
from trainref.nn import Layer
from trainref.tensor import Tensor, to_tensor
from trainref.tensor.creation import zeros_like


def gradient_state(model: Layer) -> dict[str, Tensor | None]:
    """Return the gradients by parameter name. All-zero ones on the CPU become None, and None is left out.

    The two differ: Adam moves a parameter whose gradient is zero, and skips one that has none.
    """
    gradients = [(name, parameter.grad) for name, parameter in model.named_parameters()]
    return {name: None if _is_known_zero(grad) else grad for name, grad in gradients if grad is not None}


def _is_known_zero(gradient: Tensor) -> bool:
    # Asking a GPU would make the host wait.
    return device_of(gradient.array) is CPU and not gradient.array.any()


def set_gradient_state(model: Layer, state: Mapping[str, Any]) -> None:
    for name, parameter in model.named_parameters():
        if name not in state:
            parameter.grad = None
        elif state[name] is None:
            parameter.grad = zeros_like(parameter)
        else:
            # A half-precision parameter's gradient is float32 once it is a sum, or unscaled.
            dtype = float32 if is_half(parameter.dtype) and state[name].dtype == float32 else parameter.dtype
            parameter.grad = to_tensor(state[name], dtype, device_of(parameter.array).place)


def mean_gradient_state(model: Layer, by_rank: Sequence[Mapping[str, Any]]) -> dict[str, Tensor | None]:
    """Return the full gradients that averaging over the saved ranks would give."""
    means: dict[str, Tensor | None] = {}
    for name, parameter in model.named_parameters():
        saved = [state.get(name) for state in by_rank]
        if any(each is not None for each in saved):
            arrays = [None if each is None else to_host(each.array) for each in saved]
            means[name] = _mean(name, parameter, arrays)
        elif any(name in state for state in by_rank):
            means[name] = None
    return means


def _mean(name: str, parameter: Tensor, by_rank: list[Any]) -> Tensor:
    def is_shard(gradient: Any) -> bool:
        return gradient is not None and gradient.ndim > parameter.ndim

    mean = np.zeros(parameter.size)
    for gradient in by_rank:
        if gradient is not None and not is_shard(gradient):
            mean += gradient.reshape(-1)
    mean /= len(by_rank)
    if shared := sum(each.size for each in by_rank if is_shard(each)):
        # Shards are averages already, and are concatenated in rank order. A zero shard has no saved size.
        runs = [(has_shards, list(run)) for has_shards, run in groupby(by_rank, is_shard)]
        if shared < parameter.size and sum(not has_shards for has_shards, _ in runs) > 1:
            raise ValueError(
                f"the sharded gradient of {name} awaits a step, and cannot be put together for other ranks. "
                f"Resume on {len(by_rank)} ranks, and save after the optimizer's next step"
            )
        gap = [np.zeros(max(parameter.size - shared, 0))]
        flat = np.concatenate(
            [each.reshape(-1) for has_shards, run in runs for each in (run if has_shards else gap)]
        )
        if flat.size != mean.size:
            raise ValueError(f"the saved gradient of {name} has {flat.size} elements, expected {mean.size}")
        mean += flat
    dtype = next(each.dtype for each in by_rank if each is not None)
    return Tensor(mean.reshape(parameter.array.shape).astype(dtype))
