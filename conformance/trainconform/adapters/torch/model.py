"""The suite's `Net` as a torch module, for the adapter of any framework that is built on torch."""

from collections import OrderedDict
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from trainconform.adapters.torch.device import to_array, to_tensor
from trainconform.backend import Arrays, Net, Probe


def build_model(net: Net, device: str, dropout: float = 0.0) -> Any:
    layers = OrderedDict()
    for index, (inputs, outputs) in enumerate(pairwise(net.sizes)):
        if index == 1 and net.batch_norm:
            layers["norm"] = nn.BatchNorm1d(inputs, device=device)
        if index > 0:
            layers[f"tanh{index}"] = nn.Tanh()
        if index == 1 and dropout:
            layers["dropout"] = nn.Dropout(dropout)
        layers[f"dense{index}"] = nn.Linear(inputs, outputs, device=device)
    model = nn.Sequential(layers)
    if net.tied:
        model.dense1.weight = model.dense0.weight
    tensors = named_tensors(model)
    with torch.no_grad():
        for name, value in net.weights().items():
            tensors[name].copy_(to_tensor(value.T, device))
    return model


def named_tensors(model: Any) -> dict[str, Any]:
    """The layers' own tensors under `Net`'s names. A weight is the transpose of `Net`'s."""
    tensors: dict[str, Any] = {}
    for path, layer in model.named_modules():
        name = path.rpartition(".")[2]  # a compiled model has its layers one level down
        if name.startswith("dense"):
            index = name.removeprefix("dense")
            tensors |= {f"w{index}": layer.weight, f"b{index}": layer.bias}
        elif name == "norm":
            tensors |= {"mean": layer.running_mean, "variance": layer.running_var}
    return tensors


def read_model(model: Any, device: str) -> Arrays:
    return {name: to_array(tensor, device).T for name, tensor in named_tensors(model).items()}


def report_step(probe: Probe, done: int, ids: Any, model: Any, optimizer: Any) -> None:
    """Call `probe.update` for a model on the CPU, which may be inside wrappers."""
    dropouts = [layer for layer in model.modules() if isinstance(layer, nn.Dropout)]
    draws = dropouts[0](torch.ones(32)) if dropouts else None
    probe.update(done, ids, optimizer.param_groups[0]["lr"], read_model(model, "cpu"), draws)
