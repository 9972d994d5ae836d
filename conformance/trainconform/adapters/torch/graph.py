"""`torch.compile`, `torch.export` and `autograd.Function`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from trainconform.adapters.torch.capturing import compiled
from trainconform.adapters.torch.device import OnDevice
from trainconform.backend import Array, Arrays, GraphPart, GraphPlan, Unsupported, mark_python
from trainconform.pytorch import build_model, named_tensors, read_weights

_TOP_LEVEL = (
    *("maximum", "matmul", "exp", "log", "sqrt", "abs", "tanh", "sin", "clip", "where"),
    *("sum", "mean", "argmax", "reshape", "sigmoid"),
)
_FUNCTIONAL = ("relu", "gelu", "softmax", "log_softmax", "embedding", "cross_entropy", "conv2d", "max_pool2d")


class CustomTanh(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, x: Any, factor: float) -> Any:
        y = torch.tanh(x)
        ctx.save_for_backward(y)
        ctx.factor = factor
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        (y,) = ctx.saved_tensors
        return gradient * (1 - y * y) * ctx.factor, None


class Model(nn.Module):  # type: ignore[misc]
    def __init__(self, plan: GraphPlan, device: str) -> None:
        super().__init__()
        self.plan = plan
        self.net = build_model(plan.net, device)
        self.dropout = nn.Dropout(plan.dropout)

    def forward(self, values: Any) -> Any:
        mark_python()
        if self.plan.dead_branch:
            torch.sin(values)
        for name, layer in self.net.named_children():
            is_custom = self.plan.custom_gradient is not None and name.startswith("tanh")
            values = CustomTanh.apply(values, self.plan.custom_gradient) if is_custom else layer(values)
        if self.plan.factor is not None:
            factor = self.plan.factor()
            values = values * (
                torch.as_tensor(factor, device=values.device) if isinstance(factor, np.ndarray) else factor
            )
        return self.dropout(values) if self.plan.dropout else values


class Graph(OnDevice, GraphPart):
    supports = ("dropout", "custom_gradient", "dead_branch", "factor")

    def build(self, plan: GraphPlan) -> Model:
        return Model(plan, self._device)

    def capture(self, model: Any) -> Any:
        return compiled(model)

    def read(self, model: Any) -> Arrays:
        return read_weights(model.net, self._device)

    def forward(self, model: Any, inputs: Array) -> Any:
        return model(self.tensor(inputs))

    def gradients(self, model: Any, inputs: Array, targets: Array) -> tuple[Array, dict[str, Array | None]]:
        outputs = self.forward(model, inputs)
        functional.mse_loss(outputs, self.tensor(targets)).backward()
        gradients = {name: self._gradient(each) for name, each in named_tensors(model.net).items()}
        model.zero_grad()
        return self.array(outputs), gradients

    def _gradient(self, parameter: Any) -> Array | None:
        return None if parameter.grad is None else self.array(parameter.grad).T

    def step(self, model: Any, inputs: Array, targets: Array, learning_rate: float) -> None:
        functional.mse_loss(self.forward(model, inputs), self.tensor(targets)).backward()
        torch.optim.SGD(model.parameters(), learning_rate).step()
        model.zero_grad()

    def set_training(self, model: Any, training: bool) -> None:
        if isinstance(model, torch.fx.GraphModule):
            raise Unsupported(
                "torch.export fixes the mode, and its module refuses train() and eval()",
                lacking_in="framework",
            )
        model.train(training)

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def load_state(self, model: Any, source: Any) -> None:
        """Load into the inner module. `state.crosses-modes` grades the keys of the compiled wrapper."""
        model.net.load_state_dict(source.net.state_dict())

    def assign(self, model: Any, name: str, value: Array) -> None:
        with torch.no_grad():
            named_tensors(model.net)[name].copy_(self.tensor(value.T))

    def forward_no_grad(self, model: Any, inputs: Array) -> Any:
        with torch.no_grad():
            return self.forward(model, inputs)

    def backward(self, model: Any, outputs: Any) -> list[Array | None]:
        outputs.sum().backward()
        gradients = [self._gradient(each) for each in model.parameters()]
        model.zero_grad()
        return gradients

    def operators(self) -> dict[str, Callable[..., Any]]:
        return {
            "add": operator.add,
            "subtract": operator.sub,
            "multiply": operator.mul,
            "divide": operator.truediv,
            "max": torch.amax,
            "transpose": torch.permute,
            "concat": lambda x, y, axis: torch.cat([x, y], axis),
            "layer_norm": lambda x, size: functional.layer_norm(x, [size]),
            **{name: getattr(torch, name) for name in _TOP_LEVEL},
            **{name: getattr(functional, name) for name in _FUNCTIONAL},
        }

    def capture_function(self, function: Callable[..., Any]) -> Any:
        return compiled(function)

    def export(self, model: Any, example: Array, path: str) -> None:
        torch.export.save(torch.export.export(model.eval(), (self.tensor(example),)), f"{path}.pt2")

    def load(self, path: str) -> Any:
        return torch.export.load(f"{path}.pt2").module()

    def exported_operators(self, loaded: Any) -> list[str]:
        return [str(node.target) for node in loaded.graph.nodes if node.op == "call_function"]
