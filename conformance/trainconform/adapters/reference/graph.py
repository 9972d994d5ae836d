"""trainref's `jit`, `static` and `PyLayer`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import trainref
from trainconform.adapters import paddle_api
from trainconform.adapters.reference.device import on_device, read_on_device
from trainconform.backend import Array, Arrays, GraphPart, GraphPlan, mark_python
from trainref import Tensor, jit, nn, static
from trainref.nn import functional


class CustomTanh(trainref.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: float) -> Tensor:
        y = trainref.tanh(x)
        ctx.save_for_backward(y)
        ctx.factor = factor
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (y,) = ctx.saved_tensor()
        return gradient * (1 - y * y) * ctx.factor


class Model(nn.Layer):
    def __init__(self, plan: GraphPlan) -> None:
        super().__init__()
        self.plan = plan
        self.net = paddle_api.build_model(trainref, plan.net)
        self.dropout = nn.Dropout(plan.dropout)

    def forward(self, values: Tensor) -> Any:
        mark_python()
        if self.plan.dead_branch:
            trainref.sin(values)
        for name, layer in self.net.named_children():
            is_custom = self.plan.custom_gradient is not None and name.startswith("tanh")
            values = CustomTanh.apply(values, self.plan.custom_gradient) if is_custom else layer(values)
        return self.dropout(values) if self.plan.dropout else values


class Sum(nn.Layer):
    def __init__(self, first: int, second: int) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[self.first] + inputs[self.second]


def _gradient(parameter: Tensor) -> Array | None:
    return None if parameter.grad is None else on_device(parameter.grad).numpy()


class Graph(GraphPart):
    supports = ("dropout", "custom_gradient", "dead_branch")

    def tensor(self, array: Array) -> Tensor:
        return on_device(trainref.to_tensor(array))

    def array(self, tensor: Tensor) -> Array:
        return on_device(tensor).numpy()

    def build(self, plan: GraphPlan) -> Model:
        return Model(plan)

    def capture(self, model: Model) -> Model:
        return jit.to_static(model)

    def read(self, model: Model) -> Arrays:
        return read_on_device(model.net)

    def forward(self, model: nn.Layer, inputs: Array) -> Any:
        return model(self.tensor(inputs))

    def gradients(self, model: Model, inputs: Array, targets: Array) -> tuple[Array, dict[str, Array | None]]:
        outputs = self.forward(model, inputs)
        functional.mse_loss(outputs, self.tensor(targets)).backward()
        gradients = {name: _gradient(each) for name, each in paddle_api.named_tensors(model.net).items()}
        model.clear_gradients()
        return self.array(outputs), gradients

    def step(self, model: Model, inputs: Array, targets: Array, learning_rate: float) -> None:
        optimizer = trainref.optimizer.SGD(learning_rate, parameters=model.parameters())
        optimizer.minimize(functional.mse_loss(self.forward(model, inputs), self.tensor(targets)))
        optimizer.clear_grad()

    def set_training(self, model: nn.Layer, training: bool) -> None:
        model.train() if training else model.eval()

    def seed(self, seed: int) -> None:
        trainref.seed(seed)

    def load_state(self, model: Model, source: Model) -> None:
        model.set_state_dict(source.state_dict())

    def assign(self, model: Model, name: str, value: Array) -> None:
        paddle_api.named_tensors(model.net)[name].set_value(value)

    def forward_no_grad(self, model: nn.Layer, inputs: Array) -> Any:
        with trainref.no_grad():
            return self.forward(model, inputs)

    def backward(self, model: nn.Layer, outputs: Tensor) -> list[Array | None]:
        outputs.sum().backward()
        gradients = [_gradient(each) for each in model.parameters()]
        model.clear_gradients()
        return gradients

    def operators(self) -> dict[str, Callable[..., Any]]:
        arithmetic = ("maximum", "matmul", "exp", "log", "sqrt", "abs", "tanh", "sin", "clip", "where")
        over_axes = ("sum", "mean", "max", "argmax", "reshape", "transpose")
        of_networks = ("relu", "sigmoid", "gelu", "softmax", "log_softmax", "layer_norm", "embedding")
        return {
            "add": operator.add,
            "subtract": operator.sub,
            "multiply": operator.mul,
            "divide": operator.truediv,
            "concat": lambda x, y, axis: trainref.concat([x, y], axis),
            "cross_entropy": functional.cross_entropy,
            **{name: getattr(trainref, name) for name in (*arithmetic, *over_axes)},
            **{name: getattr(functional, name) for name in of_networks},
        }

    def capture_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jit.to_static(function)

    def export(self, model: Model, example: Array, path: str) -> None:
        jit.save(model, path, [self.tensor(example)])

    def load(self, path: str) -> jit.TranslatedLayer:
        return jit.load(path)

    def exported_operators(self, loaded: jit.TranslatedLayer) -> list[str]:
        return [step.operator for step in loaded.program().steps]

    def export_sum(self, inputs: Sequence[str], used: Sequence[str], path: str) -> None:
        specs = [static.InputSpec([2, 3], "float32", name) for name in inputs]
        jit.save(Sum(*map(inputs.index, used)), path, specs)

    def program_calls(self, folder: str) -> tuple[static.Program, Mapping[str, Callable[[Any], object]]]:
        def guard(program: Any) -> None:
            with static.program_guard(program):
                pass

        def run(program: Any) -> object:
            return static.Executor().run(
                program, {"x": np.ones(3, np.float32)}, [doubled], scope=static.Scope()
            )

        built = static.Program()
        with static.program_guard(built):
            doubled = static.data("x", [3]) * 2
        return built, {"Executor.run": run, "program_guard": guard}
