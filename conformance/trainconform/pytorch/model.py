"""The suite's `Net` as a torch module, and its weights under the suite's names."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from itertools import chain, pairwise
from typing import Any

import torch
from torch import nn

from trainconform.backend import Arrays, Net
from trainconform.backend.part import AdapterError
from trainconform.pytorch.tensors import to_array, to_tensor

_KEY = re.compile(
    r"(?P<prefix>.*?)(?:dense(?P<layer>\d+)\.(?P<kind>weight|bias)|norm\.running_(?P<stat>mean|var))"
)


def build_model(net: Net, device: str = "cpu", dropout: float = 0.0) -> Any:
    """An `nn.Sequential` with the net's first weights. Building it draws no random numbers."""
    layers = OrderedDict()
    for index, (inputs, outputs) in enumerate(pairwise(net.sizes)):
        if index == 1 and net.batch_norm:
            layers["norm"] = nn.BatchNorm1d(inputs, device=device)
        if index > 0:
            layers[f"tanh{index}"] = nn.Tanh()
        if index == 1 and dropout:
            layers["dropout"] = nn.Dropout(dropout)
        layers[f"dense{index}"] = nn.utils.skip_init(nn.Linear, inputs, outputs, device=device)
    model = nn.Sequential(layers)
    if net.tied:
        model.dense1.weight = model.dense0.weight
    tensors = named_tensors(model)
    with torch.no_grad():
        for name, value in net.weights().items():
            tensors[name].copy_(to_tensor(value.T, device))
    return model


def named_tensors(source: Any) -> dict[str, Any]:
    """The tensors of a model or of its state dict, under `Net`'s names. A weight is the transpose of `Net`'s.

    The model may be inside wrappers, and the keys may have any prefix, but there must be only one copy.
    """
    tensors, prefixes = {}, set()
    for key, tensor in source.items() if isinstance(source, Mapping) else _own_tensors(source):
        if match := _KEY.fullmatch(str(key)):
            prefixes.add(match["prefix"])
            if match["layer"]:
                tensors[match["kind"][0] + match["layer"]] = tensor
            else:
                tensors["mean" if match["stat"] == "mean" else "variance"] = tensor
    if not tensors:
        keys = f", only the keys {list(source)}" if isinstance(source, Mapping) else ""
        raise AdapterError(f"this {type(source).__name__} has no layer of the suite's model{keys}")
    if len(prefixes) > 1:
        raise AdapterError(f"expected one copy of the suite's model; found copies under {sorted(prefixes)}")
    return tensors


def _own_tensors(model: Any) -> Any:
    """Not `state_dict()`, which a framework may override or hook."""
    return chain(model.named_parameters(remove_duplicate=False), model.named_buffers())


def read_weights(source: Any, device: str = "cpu") -> Arrays:
    """A copy of the weights of a model or of its state dict, as the suite wants them."""
    return {name: to_array(tensor, device).T for name, tensor in named_tensors(source).items()}
