"""trainref's `jit`, `static` and `PyLayer`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

import trainref
from trainconform.adapters.paddle_like.graph import BaseGraph
from trainconform.adapters.paddle_like.model import build_model
from trainconform.adapters.reference.device import on_device
from trainconform.backend import Array, GraphPlan, mark_python
from trainref import Tensor, jit, nn, static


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
        self.net = build_model(trainref, plan.net)
        self.dropout = nn.Dropout(plan.dropout)

    def forward(self, values: Tensor) -> Any:
        mark_python()
        if self.plan.dead_branch:
            trainref.sin(values)
        for name, layer in self.net.named_children():
            is_custom = self.plan.custom_gradient is not None and name.startswith("tanh")
            values = CustomTanh.apply(values, self.plan.custom_gradient) if is_custom else layer(values)
        if self.plan.factor is not None:
            factor = self.plan.factor()
            values = values * (trainref.to_tensor(factor) if isinstance(factor, np.ndarray) else factor)
        return self.dropout(values) if self.plan.dropout else values


class Sum(nn.Layer):
    def __init__(self, first: int, second: int) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, *inputs: Tensor) -> Tensor:
        return inputs[self.first] + inputs[self.second]


class Graph(BaseGraph):
    api = trainref

    def tensor(self, array: Array) -> Tensor:
        return on_device(trainref.to_tensor(array))

    def array(self, tensor: Tensor) -> Array:
        return on_device(tensor).numpy()

    def build(self, plan: GraphPlan) -> Model:
        return Model(plan)

    def capture(self, model: Model) -> Model:
        return jit.to_static(model)

    def capture_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return jit.to_static(function)

    def export(self, model: Model, example: Array, path: str) -> None:
        jit.save(model, path, [self.tensor(example)])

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
