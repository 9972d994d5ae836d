"""What the layers compute, as plain functions."""

from trainref.nn.functional.activation import gelu, log_softmax, relu, sigmoid, softmax
from trainref.nn.functional.common import dropout, embedding, linear, one_hot
from trainref.nn.functional.loss import cross_entropy, mse_loss
from trainref.nn.functional.norm import batch_norm, layer_norm
from trainref.tensor.arithmetic import tanh

__all__ = [
    "batch_norm",
    "cross_entropy",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "mse_loss",
    "one_hot",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]
