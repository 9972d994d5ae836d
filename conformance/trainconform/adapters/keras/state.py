"""Keras's `get_state_tree` and `set_state_tree`. Keras cannot save a state dict to a file."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from trainconform.adapters.keras.model import build_model, read_model
from trainconform.backend import Array, Arrays, Net, StatePart

_GROUPS = ("trainable_variables", "non_trainable_variables")


class State(StatePart):
    def build(self, net: Net) -> Any:
        model = build_model(net)
        # get_state_tree() reads the optimizer too.
        model.compile(keras.optimizers.Adam(), "mse")
        return model

    def build_half(self, net: Net, dtype: str) -> Any:
        return build_model(net, dtype=dtype)

    def read(self, model: Any) -> Arrays:
        return read_model(model)

    def get_state(self, model: Any) -> dict[str, Any]:
        tree = model.get_state_tree()
        leaves = keras.tree.flatten_with_path([tree[group] for group in _GROUPS])
        return {"/".join(path[1:]): value for path, value in leaves}

    def set_state(self, model: Any, state: Mapping[str, Any]) -> object:
        tree: dict[str, dict[str, Any]] = {group: {} for group in _GROUPS}
        fixed = {variable.path for variable in model.non_trainable_variables}
        for path, value in state.items():
            tree[_GROUPS[path in fixed]][path] = value
        return model.set_state_tree(tree)

    def tensor(self, array: Array) -> Any:
        return keras.ops.convert_to_tensor(array.copy())

    def array(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def optimizer(self, model: Any, learning_rate: float) -> Any:
        model.compile(keras.optimizers.Adam(learning_rate), "mse")
        return model.optimizer

    def step(self, model: Any, optimizer: Any, inputs: Array, targets: Array) -> None:
        model.train_on_batch(inputs, targets)
