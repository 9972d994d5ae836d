"""Tensors, the functions on them, and their gradients."""

from trainref.tensor import methods as methods  # importing it attaches Tensor's methods
from trainref.tensor.core import Tensor
from trainref.tensor.creation import to_tensor
from trainref.tensor.grad_mode import is_grad_enabled, no_grad
from trainref.tensor.parameter import Parameter

__all__ = ["Parameter", "Tensor", "is_grad_enabled", "no_grad", "to_tensor"]
