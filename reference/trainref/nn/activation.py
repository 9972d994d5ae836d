"""Activation functions as layers."""

from trainref.nn import functional
from trainref.nn.layer import Layer
from trainref.tensor import Tensor


class ReLU(Layer):
    """See `functional.relu`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(x)


class Tanh(Layer):
    """See `functional.tanh`."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.tanh(x)


class GELU(Layer):
    """See `functional.gelu`."""

    def __init__(self, approximate: bool = False) -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        return functional.gelu(x, self.approximate)
