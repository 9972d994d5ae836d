"""Paddle's `to_static`, `jit.save`, `static` and `PyLayer`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle import nn, static

from trainconform.adapters.paddle.capturing import to_static
from trainconform.adapters.paddle_like.graph import BaseGraph
from trainconform.adapters.paddle_like.model import build_model
from trainconform.backend import Array, GraphPlan, mark_python


def _custom_tanh(factor: float) -> Any:
    class CustomTanh(paddle.autograd.PyLayer):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            y = paddle.tanh(x)
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            (y,) = ctx.saved_tensor()
            return gradient * (1 - y * y) * factor

    return CustomTanh


class Model(nn.Layer):  # type: ignore[misc]
    def __init__(self, plan: GraphPlan) -> None:
        super().__init__()
        self.plan = plan
        self.net = build_model(paddle, plan.net)
        self.dropout = nn.Dropout(plan.dropout)
        self.custom = None if plan.custom_gradient is None else _custom_tanh(plan.custom_gradient)
        # to_static cannot follow a loop over named_children().
        self.is_custom = [bool(self.custom) and "tanh" in name for name, _ in self.net.named_children()]

    def forward(self, values: Any) -> Any:
        mark_python()
        if self.plan.dead_branch:
            paddle.sin(values)
        for index, is_custom in enumerate(self.is_custom):
            values = self.custom.apply(values) if is_custom else self.net[index](values)  # type: ignore[union-attr]
        if self.plan.factor is not None:
            factor = self.plan.factor()
            values = values * (paddle.to_tensor(factor) if isinstance(factor, np.ndarray) else factor)
        return self.dropout(values) if self.plan.dropout else values


@contextmanager
def _static_mode() -> Iterator[None]:
    paddle.enable_static()
    try:
        yield
    finally:
        paddle.disable_static()


class Graph(BaseGraph):
    api = paddle

    def build(self, plan: GraphPlan) -> Model:
        return Model(plan)

    def capture(self, model: Model) -> Any:
        return to_static(model, full_graph=model.custom is not None)

    def drop_gradients(self, model: Any) -> None:
        """By default they would stay, as zeros."""
        model.clear_gradients(set_to_zero=False)

    def operators(self) -> dict[str, Callable[..., Any]]:
        return super().operators() | {"conv2d": nn.functional.conv2d, "max_pool2d": nn.functional.max_pool2d}

    def capture_function(self, function: Callable[..., Any]) -> Any:
        # to_static refuses a function whose only parameter is *tensors.
        def on_a_list(tensors: list[Any]) -> Any:
            return function(*tensors)

        captured = to_static(on_a_list)
        return lambda *tensors: captured(list(tensors))

    def export(self, model: Model, example: Array, path: str) -> None:
        paddle.jit.save(to_static(model), path, [self.tensor(example)])

    def exported_operators(self, loaded: Any) -> list[str]:
        return [operation.name() for operation in loaded.program().global_block().ops]

    def export_sum(self, inputs: Sequence[str], used: Sequence[str], path: str) -> None:
        with _static_mode(), static.program_guard(static.Program(), static.Program()):
            feeds = {name: static.data(name, [2, 3], "float32") for name in inputs}
            total = feeds[used[0]] + feeds[used[1]]
            static.save_inference_model(path, list(feeds.values()), [total], static.Executor())

    def program_calls(self, folder: str) -> tuple[Any, Mapping[str, Callable[[Any], object]]]:
        @_static_mode()
        def run(program: Any) -> object:
            return static.Executor().run(program, {"x": np.ones((2, 3), np.float32)}, [outputs])

        @_static_mode()
        def load_vars(program: Any) -> object:
            return static.load_vars(static.Executor(), folder, program, predicate=lambda _: False)

        @_static_mode()
        def guard(program: Any) -> None:
            with static.program_guard(program):
                pass

        with _static_mode(), static.program_guard(built := static.Program(), static.Program()):
            outputs = static.data("x", [2, 3], "float32") * 2
        return built, {"load_vars": load_vars, "program_guard": guard, "Executor.run": run}
