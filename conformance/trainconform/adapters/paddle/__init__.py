"""The adapter for PaddlePaddle, with PaddleSpeech's trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle

from trainconform.adapters import paddle_api
from trainconform.adapters.paddle import speech
from trainconform.adapters.paddle.capturing import to_static
from trainconform.adapters.paddle.graph import Graph
from trainconform.adapters.paddle.monitor import Monitor
from trainconform.adapters.paddle.parallel import Parallel
from trainconform.adapters.paddle.trainer import Trainer
from trainconform.backend import Array, Backend


class State(paddle_api.State):
    """Paddle has no uint16: it exchanges bfloat16 with NumPy as those bits."""

    api = paddle
    dtypes = (
        *("bool", "int8", "int16", "int32", "int64", "uint8"),
        *("bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    )
    suffixes = (".pdparams",)

    def tensor(self, array: Array) -> Any:
        return paddle.to_tensor(array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array)

    def array(self, tensor: Any) -> Any:
        return tensor.numpy().view(ml_dtypes.bfloat16) if tensor.dtype == paddle.bfloat16 else tensor.numpy()

    def capture(self, model: Any) -> Any:
        return to_static(model)

    def place_of(self, tensor: Any) -> Any:
        """`set` refuses the general kind of place that a tensor reports."""
        return paddle.CPUPlace()


class Tensors(paddle_api.Tensors):
    """Its `async_write` is private, and is not in the CPU build."""

    dtypes = State.dtypes

    def tensor(self, array: Array) -> Any:
        return State().tensor(array)

    def array(self, tensor: Any) -> Any:
        return State().array(tensor)


class Loader(paddle_api.Loader):
    api = paddle

    def set_config(self, config: Mapping[str, Any] | str) -> None:
        paddle.incubate.autotune.set_config(config)


class PaddleBackend(Backend):
    name = "paddle"
    version = paddle.__version__
    packages = speech.versions()
    paddle_conventions = True
    options = (
        "Ranks use gloo on loopback, and find_unused_parameters where a layer may go unused.",
        "Graph mode is to_static(full_graph=True), which never falls back to eager mode.",
    )
    glue = (
        "The updater has its own update_core, as in PaddleSpeech's recipes; the stock one calls methods "
        "that Adam lacks.",
        "The updater has the attributes logger, filehandler, msg and batch_size, which the trainer reads.",
    )
    known_deviations = Path(__file__).with_name("known.toml")

    def state(self) -> State:
        return State()

    def trainer(self) -> Trainer:
        return Trainer(speech.load())

    def loader(self) -> Loader:
        return Loader()

    def monitor(self) -> Monitor:
        return Monitor()

    def tensor(self) -> Tensors:
        return Tensors()

    def graph(self) -> Graph:
        return Graph()

    def parallel(self) -> Parallel:
        return Parallel()
