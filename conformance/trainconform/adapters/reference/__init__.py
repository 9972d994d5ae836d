"""The adapter for trainref, the reference runtime."""

from collections.abc import Collection
from importlib import import_module, metadata
from typing import Any

import trainref
from trainconform.adapters.common import installed_versions
from trainconform.adapters.paddle_like.state import BaseState
from trainconform.adapters.reference.device import load_cupy, on_device, read_on_device, start_gpu
from trainconform.adapters.reference.graph import Graph
from trainconform.adapters.reference.loader import Loader
from trainconform.adapters.reference.monitor import Monitor
from trainconform.adapters.reference.parallel import Parallel
from trainconform.adapters.reference.tensor import DTYPES, Tensors
from trainconform.adapters.reference.text import Text
from trainconform.adapters.reference.trainer import Trainer
from trainconform.backend import Array, Backend, Net
from trainref.device import compiled


class State(BaseState):
    api = trainref
    dtypes = DTYPES
    suffixes = (".pdparams", ".safetensors")

    def build_half(self, net: Net, dtype: str) -> Any:
        return self.build(net).astype(dtype)

    def read(self, model: Any) -> dict[str, Array]:
        return read_on_device(model)

    def tensor(self, array: Array) -> Any:
        return on_device(super().tensor(array))

    def capture(self, model: Any) -> Any:
        return trainref.jit.to_static(model)


class ReferenceBackend(Backend):
    name = "reference"
    version = metadata.version("trainconform")
    devices: Collection[str] = ("cpu", "cuda")
    stores = ("s3",)
    paddle_conventions = True

    def __init__(self, device: str = "cpu") -> None:
        super().__init__(device)
        if device == "cuda":
            self.packages = {"cupy": load_cupy()}

    def use_store(self) -> None:
        # trainref imports these when it needs them. Here that happens once, before the forks.
        for module in ("obstore", "botocore.session"):
            import_module(module)
        self.packages = {**self.packages, **installed_versions("obstore")}

    def warm_up(self) -> None:
        compiled.library()

    def start(self) -> None:
        if self.device == "cuda":
            start_gpu()

    def state(self) -> State:
        return State()

    def trainer(self) -> Trainer:
        return Trainer()

    def loader(self) -> Loader:
        return Loader()

    def monitor(self) -> Monitor:
        return Monitor()

    def tensor(self) -> Tensors:
        return Tensors()

    def parallel(self) -> Parallel:
        return Parallel()

    def graph(self) -> Graph:
        return Graph()

    def text(self) -> Text:
        return Text()
