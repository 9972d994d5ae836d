"""Tensors, and the functions on them."""

# `core` comes first: the other modules name its Tensor only when they are called.
from trainref.tensor.core import Tensor
from trainref.tensor.creation import to_tensor
from trainref.tensor.parameter import Parameter
from trainref.tensor.storage import ArraySlot

__all__ = ["ArraySlot", "Parameter", "Tensor", "to_tensor"]
