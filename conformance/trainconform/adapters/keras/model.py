"""The suite's `Net` as a Keras model, and its dataset as a PyDataset."""

import math
from typing import Any

import keras
import numpy as np

from trainconform.backend import Arrays, Net, Plan, Unsupported


def build_model(net: Net, dropout: float = 0.0, dtype: str | None = None) -> Any:
    if net.tied:
        raise Unsupported(
            "the adapter ties no weights: Keras shares whole layers, and one weight needs a custom layer",
            lacking_in="adapter",
        )
    layers = [keras.Input(net.sizes[:1])]
    for index, units in enumerate(net.sizes[1:]):
        if index == 1 and net.batch_norm:
            layers.append(keras.layers.BatchNormalization(name="norm"))
        if index > 0:
            layers.append(keras.layers.Activation("tanh"))
        if index == 1 and dropout:
            layers.append(keras.layers.Dropout(dropout, name="dropout"))
        layers.append(
            keras.layers.Dense(units, kernel_initializer="zeros", dtype=dtype, name=f"dense{index}")
        )
    model = keras.Sequential(layers, name="net")
    variables = _named_variables(model)
    for name, value in net.weights().items():
        variables[name].assign(value)
    return model


def _named_variables(model: Any) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    for layer in model.layers:
        if layer.name.startswith("dense"):
            index = layer.name.removeprefix("dense")
            variables |= {f"w{index}": layer.kernel, f"b{index}": layer.bias}
        elif layer.name == "norm":
            variables |= {"mean": layer.moving_mean, "variance": layer.moving_variance}
    return variables


def read_model(model: Any) -> Arrays:
    return {name: np.array(variable.value) for name, variable in _named_variables(model).items()}


def read_average(model: Any) -> Arrays:
    """The optimizer has an average for each weight, in the weights' order."""
    averages = [each for each in model.optimizer.variables if each.name.endswith("_average")]
    by_weight = dict(zip(map(id, model.trainable_variables), averages, strict=True))
    return {name: np.array(by_weight[id(each)].value) for name, each in _named_variables(model).items()}


class Batches(keras.utils.PyDataset):  # type: ignore[misc]
    """Yields inputs, targets and ids. The ids pose as sample weights, and `probing` removes them."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self._samples, self._size = plan.dataset(), plan.batch_size

    def __len__(self) -> int:
        return math.ceil(len(self._samples) / self._size)

    def __getitem__(self, batch: int) -> Any:
        indices = range(len(self._samples))[batch * self._size :][: self._size]
        ids, inputs, targets = map(np.stack, zip(*(self._samples[index] for index in indices), strict=True))
        return inputs, targets, ids
