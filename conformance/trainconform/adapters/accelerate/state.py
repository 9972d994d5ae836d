"""Prepared models and optimizers, and a whole model through `save_state` and `load_state`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from trainconform.adapters.torch.state import EagerState
from trainconform.backend import Array, Net


class State(EagerState):
    model_formats = ("safetensors", "a pickle")

    def __init__(self) -> None:
        super().__init__()
        self._plain = Accelerator(cpu=True)
        # save_state saves everything that an Accelerator has prepared, so each model needs its own.
        self._owners: dict[Any, Any] = {}

    def build(self, net: Net) -> Any:
        owner = Accelerator(cpu=True)
        model = owner.prepare(super().build(net))
        self._owners[model] = owner
        return model

    def build_half(self, net: Net, dtype: str) -> Any:
        return self.build(net).to(getattr(torch, dtype))

    def get_state(self, model: Any) -> Any:
        return self._plain.get_state_dict(model)

    def set_state(self, model: Any, state: Mapping[str, Any]) -> object:
        return self._plain.unwrap_model(model).load_state_dict(state)

    def save(self, state: Any, path: str) -> None:
        self._plain.save(state, path)

    def save_model(self, model: Any, folder: Path, model_format: str) -> None:
        self._owners[model].save_state(str(folder), safe_serialization=model_format == "safetensors")

    def load_model(self, model: Any, folder: Path, model_format: str) -> None:
        self._owners[model].load_state(str(folder))

    def optimizer(self, model: Any, learning_rate: float) -> Any:
        return self._plain.prepare(super().optimizer(model, learning_rate))

    def joint_optimizer(self, models: Mapping[str, Any], learning_rate: float) -> Any:
        return self._plain.prepare(super().joint_optimizer(models, learning_rate))

    def step(self, model: Any, optimizer: Any, inputs: Array, targets: Array) -> None:
        self._plain.backward(torch.nn.functional.mse_loss(model(self.tensor(inputs)), self.tensor(targets)))
        optimizer.step()
        optimizer.zero_grad()
