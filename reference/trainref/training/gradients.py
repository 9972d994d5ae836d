"""Gradients that are waiting for an optimizer step, in the form that a snapshot holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainref.device import xp
from trainref.nn import Layer
from trainref.tensor import Tensor, to_tensor


def gradient_state(model: Layer) -> dict[str, Tensor | None]:
    """The gradients by parameter name. One that is all zeros is None here, and one that is None is left out.

    The two differ: Adam moves a parameter whose gradient is zero, and skips one that has none.
    """
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {name: grad if grad.array.any() else None for name, grad in gradients.items() if grad is not None}


def set_gradient_state(model: Layer, state: Mapping[str, Any]) -> None:
    for name, parameter in model.named_parameters():
        if name not in state:
            parameter.grad = None
        elif state[name] is None:
            parameter.grad = Tensor(xp().zeros_like(parameter.array))
        else:
            parameter.grad = to_tensor(state[name], dtype=parameter.dtype)
