"""Builds the suite's `Net` from the framework's layers."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from trainconform.backend import Arrays, Net


def build_model(api: Any, net: Net, dropout: float = 0.0) -> Any:
    layers = []
    for index, (inputs, outputs) in enumerate(pairwise(net.sizes)):
        if index == 1 and net.batch_norm:
            layers.append(("norm", api.nn.BatchNorm1D(inputs)))
        if index > 0:
            layers.append((f"tanh{index}", api.nn.Tanh()))
        if index == 1 and dropout:
            layers.append(("dropout", api.nn.Dropout(dropout)))
        layers.append((f"dense{index}", api.nn.Linear(inputs, outputs)))
    model = api.nn.Sequential(*layers)
    if net.tied:
        model.dense1.weight = model.dense0.weight
    tensors = named_tensors(model)
    for name, value in net.weights().items():
        tensors[name].set_value(value)
    return model


def named_tensors(model: Any) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for name, layer in model.named_children():
        if name.startswith("dense"):
            index = name.removeprefix("dense")
            tensors |= {f"w{index}": layer.weight, f"b{index}": layer.bias}
        elif name == "norm":
            tensors |= {"mean": layer._mean, "variance": layer._variance}
    return tensors


def read_model(model: Any) -> Arrays:
    return {name: tensor.numpy() for name, tensor in named_tensors(model).items()}


def read_state(model: Any, state: Mapping[str, Any]) -> Arrays:
    """Read a state dict that has the model's keys."""
    keys = {id(tensor): key for key, tensor in model.state_dict().items()}
    return {name: state[keys[id(tensor)]].numpy() for name, tensor in named_tensors(model).items()}
