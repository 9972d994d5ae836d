"""Common operators with test arguments and NumPy formulas, and a way to run many as one function."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from trainconform.arrays import dtype_and_shape
from trainconform.backend import Array, GraphPart, mark_python
from trainconform.backend.part import AdapterError
from trainconform.errors import did_you_mean
from trainconform.harness.expect import brief, expect, require, to_numpy
from trainconform.scenarios import mlp
from trainconform.scenarios.graphs.driver import GraphDriver, ModelMode


@dataclass(frozen=True)
class OperatorCase:
    name: str
    formula: Callable[..., Any]
    tensors: tuple[Array, ...]
    options: tuple[Any, ...] = ()

    def expected(self) -> Array:
        exact = (each.astype(np.float64) if each.dtype.kind == "f" else each for each in self.tensors)
        return np.asarray(self.formula(*exact, *self.options))

    def __str__(self) -> str:
        tensors = map(dtype_and_shape, self.tensors)
        return f"{self.name}({', '.join([*tensors, *map(str, self.options)])})"


def _log_softmax(x: Array, axis: int) -> Any:
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def _layer_norm(x: Array, size: int) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + mlp.EPSILON)


def _conv2d(x: Array, weight: Array) -> Any:
    return np.einsum("nchwij,ocij->nohw", sliding_window_view(x, weight.shape[2:], (2, 3)), weight)


def _max_pool2d(x: Array, size: int) -> Any:
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::size, ::size].max((-2, -1))


def cases(seed: int) -> dict[str, OperatorCase]:
    """Each seed gives different values with the same shapes."""
    random = np.random.default_rng([13, seed])

    def floats(*shape: int, low: float = -3, high: float = 3) -> Array:
        return random.uniform(low, high, shape).astype(np.float32)

    x, row, positive = floats(3, 4, 5), floats(5), floats(3, 4, 5, low=0.5)
    # exp overflows on these in float32, unless the largest is subtracted first.
    logits = floats(4, 6) + np.array([[0], [100], [-100], [0]], np.float32)
    ids, image = random.integers(0, 6, 4, dtype=np.int64), floats(2, 2, 5, 6)
    table = [
        OperatorCase("add", np.add, (x, row)),
        OperatorCase("subtract", np.subtract, (floats(4, 1), x)),
        OperatorCase("multiply", np.multiply, (x, floats(3, 1, 5))),
        OperatorCase("divide", np.divide, (row, positive)),
        OperatorCase("maximum", np.maximum, (x, row)),
        OperatorCase("matmul", np.matmul, (x, floats(5, 2))),
        *(OperatorCase(name, getattr(np, name), (x,)) for name in ("exp", "abs", "tanh", "sin")),
        *(OperatorCase(name, getattr(np, name), (positive,)) for name in ("log", "sqrt")),
        OperatorCase("sum", np.sum, (x,), (1,)),
        OperatorCase("mean", np.mean, (x,), (-1,)),
        OperatorCase("max", np.max, (x,), (0,)),
        OperatorCase("argmax", np.argmax, (x,), (1,)),
        OperatorCase("reshape", np.reshape, (x,), ((6, -1),)),
        OperatorCase("transpose", np.transpose, (x,), ((1, 2, 0),)),
        OperatorCase("clip", np.clip, (x,), (-1.0, 2.0)),
        OperatorCase("where", np.where, (floats(3, 4, 5) > 0, x, positive)),
        OperatorCase("concat", lambda x, y, axis: np.concatenate([x, y], axis), (x, floats(3, 2, 5)), (1,)),
        OperatorCase("relu", lambda x: np.maximum(x, 0), (x,)),
        OperatorCase("sigmoid", lambda x: 1 / (1 + np.exp(-x)), (x,)),
        OperatorCase("gelu", lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2, (x,)),
        OperatorCase("softmax", lambda x, axis: np.exp(_log_softmax(x, axis)), (logits,), (-1,)),
        OperatorCase("log_softmax", _log_softmax, (logits,), (1,)),
        OperatorCase("layer_norm", _layer_norm, (x,), (5,)),
        OperatorCase("embedding", lambda ids, weight: weight[ids], (ids, floats(6, 3))),
        OperatorCase(
            "cross_entropy", lambda x, ids: -_log_softmax(x, 1)[range(len(ids)), ids].mean(), (logits, ids)
        ),
        OperatorCase("conv2d", _conv2d, (image, floats(3, 2, 2, 3))),
        OperatorCase("max_pool2d", _max_pool2d, (image,), (2,)),
    ]
    return {case.name: case for case in table}


def operators_of(part: GraphPart) -> Mapping[str, Callable[..., Any]]:
    operators: object = part.operators()
    if not isinstance(operators, Mapping):
        raise AdapterError(f"operators() must return a mapping; found {brief(operators)}")
    known = cases(0)
    for name, function in operators.items():
        require(name in known, f"operators() lists the unknown {name!r}.{did_you_mean(str(name), known)}")
        require(callable(function), f"operators()[{name!r}] must be callable; found {brief(function)}")
    return operators


class OperatorTable(GraphDriver):
    """Runs several operators as one function, so that they need only one capture. Options are constants."""

    def __init__(
        self, part: GraphPart, mode: ModelMode, listed: Sequence[OperatorCase], graded: bool = True
    ) -> None:
        super().__init__(part, mode, graded)
        operators, end = operators_of(part), 0
        calls = []
        for case in listed:
            start, end = end, end + len(case.tensors)
            calls.append((operators[case.name], start, end, case.options))

        def table(*tensors: Any) -> list[Any]:
            mark_python()
            return [operator(*tensors[start:end], *options) for operator, start, end, options in calls]

        # A compiler may limit the captures of one code object.
        table.__code__ = table.__code__.replace()
        self._python = table
        self._function: Callable[..., Any] | None = table if mode == ModelMode.EAGER else None

    def run(self, listed: Sequence[OperatorCase]) -> list[Array]:
        """Runs on these cases' tensors. The first run also captures, since either step may raise."""
        if self._function is None:
            self._function = self.part.capture_function(self._python)
            require(callable(self._function), "capture_function() must return a function")
        results = self._function(*(self.part.tensor(each.copy()) for case in listed for each in case.tensors))
        is_complete = isinstance(results, Sequence) and len(results) == len(listed)
        expect(is_complete, "the function's result", f"{len(listed)} tensors", brief(results))
        return [to_numpy(self.part, each) for each in results]
