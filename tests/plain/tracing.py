"""Operators on NumPy, which run at once on tensors and are written down on symbols."""

import math
from dataclasses import dataclass, field

import numpy as np


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def standardize(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def conv2d(x, weight):
    rows, columns = (x.shape[axis] - weight.shape[axis] + 1 for axis in (2, 3))
    return sum(
        np.einsum("nchw,oc->nohw", x[:, :, i : i + rows, j : j + columns], weight[:, :, i, j])
        for i, j in np.ndindex(weight.shape[2:])
    )


def max_pool2d(x, size):
    if size < 1:
        raise ValueError(f"the size is {size}")
    rows, columns = (length // size for length in x.shape[2:])
    return (
        x[:, :, : rows * size, : columns * size].reshape(*x.shape[:2], rows, size, columns, size).max((3, 5))
    )


def track(x, mean, variance):
    mean += (x.mean(0) - mean) / 4
    variance += (x.var(0) - variance) / 4
    return x


NUMPYS = "add subtract multiply divide maximum matmul exp log sqrt abs tanh sin sum mean max argmax"
NUMPYS += " reshape transpose clip where"
PUBLIC = {name: getattr(np, name) for name in NUMPYS.split()} | {
    "concat": lambda x, y, axis: np.concatenate((x, y), axis),
    "relu": lambda x: x * (x > 0),
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * np.vectorize(math.erfc, [x.dtype])(-x / 2**0.5) / 2,
    "softmax": lambda x, axis: np.exp(log_softmax(x, axis)),
    "log_softmax": log_softmax,
    "layer_norm": lambda x, size: standardize(x, -1),
    "embedding": lambda ids, weight: weight.take(ids, 0),
    "cross_entropy": lambda x, ids: -np.take_along_axis(log_softmax(x, 1), ids[:, None], 1).mean(),
    "conv2d": conv2d,
    "max_pool2d": max_pool2d,
}
FORMULAS = PUBLIC | {
    "dense": lambda x, w, b: x @ w + b,
    "own_tanh": lambda x, factor: np.tanh(x),
    "track": track,
    "batch_norm": lambda x: standardize(x, 0),
    "fixed_norm": lambda x, mean, variance: (x - mean) / np.sqrt(variance + 1e-5),
    "masked": np.multiply,
}
# From the result's gradient, the result and the arguments: the gradients of the first arguments.
RULES = {
    "dense": lambda g, y, x, w, b: (g @ w.T, x.T @ g, g.sum(0)),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "own_tanh": lambda g, y, x, factor: (g * (1 - y * y) * factor,),
    "track": lambda g, y, *_: (g,),
    "batch_norm": lambda g, y, x: ((g - g.mean(0) - y * (g * y).mean(0)) / np.sqrt(x.var(0) + 1e-5),),
    "fixed_norm": lambda g, y, x, mean, variance: (g / np.sqrt(variance + 1e-5),),
    "masked": lambda g, y, x, mask: (g * mask,),
}


@dataclass(eq=False)
class Tensor:
    data: np.ndarray
    name: str = ""
    """A weight's."""
    operator: str = ""
    arguments: tuple = ()


def bare(arguments):
    return [each.data if isinstance(each, Tensor) else each for each in arguments]


def backward(tensor, gradient):
    """By the weights' names. No tensor is used twice."""
    if not tensor.operator:
        return {tensor.name: gradient} if tensor.name else {}
    slopes = RULES[tensor.operator](gradient, tensor.data, *bare(tensor.arguments))
    below = zip(tensor.arguments, slopes, strict=False)
    return {name: value for pair in below for name, value in backward(*pair).items()}


@dataclass(frozen=True)
class Symbol:
    """The value with this number: first come the inputs, then one for each step."""

    number: int


@dataclass
class Program:
    inputs: int
    steps: dict = field(default_factory=dict)
    """An operator and its arguments, by the number of the result."""
    outputs: list = field(default_factory=list)

    def add(self, operator, arguments):
        symbol = Symbol(self.inputs + len(self.steps))
        self.steps[symbol.number] = operator, arguments
        return symbol

    def reached(self):
        numbers = {symbol.number for symbol in self.outputs}
        for number, (_, arguments) in reversed(self.steps.items()):
            if number in numbers:
                numbers |= {each.number for each in arguments if isinstance(each, Symbol)}
        return numbers
