"""Layers, losses and gradient clipping."""

from trainref.nn import functional, initializer
from trainref.nn.activation import GELU, ReLU, Tanh
from trainref.nn.clip import ClipGradByGlobalNorm
from trainref.nn.common import Dropout, Embedding, Linear
from trainref.nn.container import LayerList, ParameterList, Sequential
from trainref.nn.layer import Layer
from trainref.nn.loss import CrossEntropyLoss, MSELoss
from trainref.nn.norm import BatchNorm1D, LayerNorm
from trainref.tensor import Parameter

__all__ = [
    "GELU",
    "BatchNorm1D",
    "ClipGradByGlobalNorm",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Layer",
    "LayerList",
    "LayerNorm",
    "Linear",
    "MSELoss",
    "Parameter",
    "ParameterList",
    "ReLU",
    "Sequential",
    "Tanh",
    "functional",
    "initializer",
]
