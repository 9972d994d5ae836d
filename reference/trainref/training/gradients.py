"""Gradients that are waiting for an optimizer step, in the form that a snapshot holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainref.device import CPU, device_of
from trainref.nn import Layer
from trainref.tensor import Tensor, to_tensor
from trainref.tensor.creation import zeros_like


def gradient_state(model: Layer) -> dict[str, Tensor | None]:
    """The gradients by parameter name. Zeros on the CPU are None here, and a gradient of None is left out.

    The two differ: Adam moves a parameter whose gradient is zero, and skips one that has none.
    """
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {
        name: None if _is_known_zero(grad) else grad for name, grad in gradients.items() if grad is not None
    }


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
            parameter.grad = to_tensor(state[name], parameter.dtype, device_of(parameter.array).place)
