"""The adapter for PaddlePaddle, with PaddleSpeech's trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from paddle.utils import unique_name

from trainconform.adapters.common import WithOption, installed_versions, read_lacks
from trainconform.adapters.paddle import speech
from trainconform.adapters.paddle.capturing import to_static
from trainconform.adapters.paddle.graph import Graph
from trainconform.adapters.paddle.monitor import Monitor
from trainconform.adapters.paddle.parallel import Parallel
from trainconform.adapters.paddle.trainer import Trainer
from trainconform.adapters.paddle_like.loader import BaseLoader
from trainconform.adapters.paddle_like.state import BaseState, BaseTensors, gradients_of
from trainconform.backend import Array, Backend, Glue, Net, Option, Unsupported

_ON_THE_TRAINER = (
    *("snapshot", "trainer", "resume", "crash"),
    *("parallel.one-snapshot-per-step", "parallel.resume-per-rank"),
)


class State(BaseState):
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

    def build_half(self, net: Net, dtype: str) -> Any:
        raise Unsupported(
            "the adapter runs on the CPU alone, where Paddle has neither matmul nor Adam in half precision",
            lacking_in="adapter",
        )

    def capture(self, model: Any) -> Any:
        return to_static(model)

    def captured_square_gradients(self, parameter_list: Any) -> list[Array]:
        return gradients_of(to_static(self.squares(parameter_list), full_graph=True))

    def place_of(self, tensor: Any) -> Any:
        """`set` refuses the general kind of place that a tensor reports."""
        return paddle.CPUPlace()


class StateWithGuardedNames(State):
    """Each model and its optimizer count their names from 0, as those of a new process do."""

    def build(self, net: Net) -> Any:
        with unique_name.guard():
            return super().build(net)

    def step(self, model: Any, optimizer: Any, inputs: Array, targets: Array) -> None:
        with unique_name.guard():
            super().step(model, optimizer, inputs, targets)


class Tensors(BaseTensors):
    """Its `async_write` is private, and is not in the CPU build."""

    dtypes = State.dtypes

    def tensor(self, array: Array) -> Any:
        return State().tensor(array)

    def array(self, tensor: Any) -> Any:
        return State().array(tensor)


class Loader(BaseLoader):
    api = paddle

    def set_config(self, config: Mapping[str, Any] | str) -> None:
        paddle.incubate.autotune.set_config(config)


class PaddleBackend(Backend):
    name = "paddle"
    version = paddle.__version__
    packages = installed_versions("paddlespeech")
    paddle_conventions = True
    options = (
        "Ranks use gloo on loopback, and find_unused_parameters where a layer may go unused.",
        "Graph mode is to_static, with MIN_GRAPH_SIZE=0 and STRICT_MODE=True so that it never runs eagerly.",
        "A PyLayer and a ParameterList get full_graph=True, since the default mode captures neither.",
    )
    glue = (
        Glue(
            "Paddle has no trainer with snapshots of this kind: the one that is graded is PaddleSpeech's.",
            touches=_ON_THE_TRAINER,
        ),
        Glue(
            "The updater has its own update_core, as in PaddleSpeech's recipes; the stock one calls methods "
            "that Adam lacks. It steps the optimizer and the schedule.",
            touches=("resume.learning-rate", "resume.optimizer", "resume.exact*"),
        ),
        Glue(
            "The updater is given logger, filehandler, msg and batch_size, which the trainer reads.",
            touches=("trainer",),
        ),
    )
    documented_options = (
        Option("unique_name.guard()", f"{__name__}:GuardedNames", ("state.optimizer-round-trip",)),
    )
    framework_lacks, adapter_lacks = read_lacks(Path(__file__).with_name("lacks.toml"))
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


class GuardedNames(WithOption, PaddleBackend):
    def state(self) -> State:
        return StateWithGuardedNames()
