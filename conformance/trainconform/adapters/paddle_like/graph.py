"""Training and inference in eager mode and in graph mode."""

import operator
from abc import ABC
from collections.abc import Callable
from typing import Any

from trainconform.adapters.paddle_like.model import named_tensors
from trainconform.backend import Array, Arrays, GraphPart

_TOP_LEVEL = (
    *("maximum", "matmul", "exp", "log", "sqrt", "abs", "tanh", "sin", "clip", "where"),
    *("sum", "mean", "max", "argmax", "reshape", "transpose"),
)
_FUNCTIONAL = (
    *("relu", "sigmoid", "gelu", "softmax", "log_softmax"),
    *("layer_norm", "embedding", "cross_entropy"),
)


class BaseGraph(GraphPart, ABC):
    """A model keeps the layers from `build_model` in its attribute `net`."""

    api: Any
    supports = ("dropout", "custom_gradient", "dead_branch", "factor")

    def tensor(self, array: Array) -> Any:
        return self.api.to_tensor(array)

    def array(self, tensor: Any) -> Any:
        return tensor.numpy()

    def read(self, model: Any) -> Arrays:
        return {name: self.array(each) for name, each in named_tensors(model.net).items()}

    def forward(self, model: Any, inputs: Array) -> Any:
        return model(self.tensor(inputs))

    def gradients(self, model: Any, inputs: Array, targets: Array) -> tuple[Array, dict[str, Array | None]]:
        outputs = self.forward(model, inputs)
        self.api.nn.functional.mse_loss(outputs, self.tensor(targets)).backward()
        gradients = {name: self._gradient(each) for name, each in named_tensors(model.net).items()}
        self.drop_gradients(model)
        return self.array(outputs), gradients

    def _gradient(self, parameter: Any) -> Array | None:
        return None if parameter.grad is None else self.array(parameter.grad)

    def drop_gradients(self, model: Any) -> None:
        model.clear_gradients()

    def step(self, model: Any, inputs: Array, targets: Array, learning_rate: float) -> None:
        self.api.nn.functional.mse_loss(self.forward(model, inputs), self.tensor(targets)).backward()
        self.api.optimizer.SGD(learning_rate, parameters=model.parameters()).step()
        self.drop_gradients(model)

    def set_training(self, model: Any, training: bool) -> None:
        model.train() if training else model.eval()

    def seed(self, seed: int) -> None:
        self.api.seed(seed)

    def load_state(self, model: Any, source: Any) -> None:
        model.set_state_dict(source.state_dict())

    def assign(self, model: Any, name: str, value: Array) -> None:
        named_tensors(model.net)[name].set_value(value)

    def forward_no_grad(self, model: Any, inputs: Array) -> Any:
        with self.api.no_grad():
            return self.forward(model, inputs)

    def backward(self, model: Any, outputs: Any) -> list[Array | None]:
        outputs.sum().backward()
        gradients = [self._gradient(each) for each in model.parameters()]
        self.drop_gradients(model)
        return gradients

    def operators(self) -> dict[str, Callable[..., Any]]:
        api = self.api
        return {
            "add": operator.add,
            "subtract": operator.sub,
            "multiply": operator.mul,
            "divide": operator.truediv,
            "concat": lambda x, y, axis: api.concat([x, y], axis),
            **{name: getattr(api, name) for name in _TOP_LEVEL},
            **{name: getattr(api.nn.functional, name) for name in _FUNCTIONAL},
        }

    def load(self, path: str) -> Any:
        return self.api.jit.load(path)
