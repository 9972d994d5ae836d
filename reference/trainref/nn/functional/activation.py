"""Activation functions."""

from trainref.arguments import flag
from trainref.ops import elementwise, network
from trainref.tensor import Tensor
from trainref.tensor.dispatch import apply, normalize_axis
from trainref.tensor.promotion import as_floating


def relu(x: Tensor) -> Tensor:
    """Return max(x, 0)."""
    return apply(network.RELU, as_floating(x))


def gelu(x: Tensor, approximate: bool = False) -> Tensor:
    """Return x times the normal distribution function of x, or with `approximate` its tanh form."""
    return apply(network.GELU, as_floating(x), approximate=flag("approximate", approximate))


def sigmoid(x: Tensor) -> Tensor:
    """Return 1 / (1 + exp(-x))."""
    return apply(elementwise.SIGMOID, as_floating(x))


def softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Return exp(x), scaled to sum to 1 along `axis`."""
    return apply(network.SOFTMAX, as_floating(x), axis=normalize_axis(axis, x.ndim))


def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    """Return the logarithm of the softmax, without its underflow."""
    return apply(network.LOG_SOFTMAX, as_floating(x), axis=normalize_axis(axis, x.ndim))
