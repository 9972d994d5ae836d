"""The adapter for trainref, the reference runtime."""

from collections.abc import Mapping
from importlib import metadata
from typing import Any

import trainref
from trainconform.adapters import paddle_api
from trainconform.adapters.reference.monitor import Monitor
from trainconform.adapters.reference.trainer import Trainer
from trainconform.backend import Backend


class State(paddle_api.State):
    api = trainref
    dtypes = (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("bfloat16", "float16", "float32", "float64", "complex64"),
    )
    suffixes = (".pdparams", ".safetensors")


class Loader(paddle_api.Loader):
    api = trainref

    def get_state(self, loader: Any) -> Any:
        return loader.state_dict()

    def set_state(self, loader: Any, state: Any) -> None:
        loader.set_state_dict(state)

    def set_config(self, config: Mapping[str, Any] | str) -> None:
        trainref.autotune.set_config(config if isinstance(config, str) else dict(config))


class ReferenceBackend(Backend):
    name = "reference"
    version = metadata.version("trainconform")
    paddle_conventions = True

    def state(self) -> State:
        return State()

    def trainer(self) -> Trainer:
        return Trainer()

    def loader(self) -> Loader:
        return Loader()

    def monitor(self) -> Monitor:
        return Monitor()
