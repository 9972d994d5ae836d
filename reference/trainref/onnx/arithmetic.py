"""The operators that work element by element. Bools and narrow types are computed in a wide type."""

import math
from collections.abc import Callable

from trainref.device import DType
from trainref.device.dtypes import int64
from trainref.onnx.graph import BOOL, Graph, Value

Translation = Callable[..., Value]


def _plain(kind: str) -> Translation:
    return lambda graph, *inputs: graph.op(kind, *map(graph.wide, inputs))


def _comparison(kind: str) -> Translation:
    return lambda graph, x, y: graph.test(kind, graph.wide(x), graph.wide(y))


def _bitwise(kind: str) -> Translation:
    return lambda graph, *inputs: graph.op(kind if inputs[0].dtype == BOOL else f"Bitwise{kind}", *inputs)


def differs(graph: Graph, x: Value, y: Value | float) -> Value:
    return graph.op("Not", graph.test("Equal", x, y))


def _divmod(graph: Graph, x: Value, y: Value) -> tuple[Value, Value]:
    """ONNX rounds a quotient toward zero, and NumPy rounds it down."""
    x, y = graph.wide(x), graph.wide(y)
    by_zero = graph.test("Equal", y, 0)
    if x.dtype.kind == "f":
        rest = graph.op("Mod", x, y, fmod=1)
        whole = graph.op("Round", graph.op("Div", graph.op("Sub", x, rest), y))
        quotient = graph.op("Where", by_zero, graph.op("Div", x, y), whole)
    else:
        # A processor traps on x / 0 and on the lowest integer / -1. For both, NumPy gives x * y.
        traps = by_zero if x.dtype.kind == "u" else graph.op("Or", by_zero, graph.test("Equal", y, -1))
        divisor = graph.op("Where", traps, 1, y)
        whole = graph.op("Div", x, divisor)
        rest = graph.op("Sub", x, graph.op("Mul", whole, divisor))
        quotient = graph.op("Where", traps, graph.op("Mul", x, y), whole)
    signs_differ = graph.op("Xor", graph.test("Less", rest, 0), graph.test("Less", y, 0))
    wraps = graph.op("And", differs(graph, rest, 0), signs_differ)
    return (
        graph.op("Sub", quotient, graph.cast(wraps, x.dtype)),
        graph.op("Where", wraps, graph.op("Add", rest, y), rest),
    )


def _power(graph: Graph, x: Value, y: Value) -> Value:
    """Runtimes take an integer's power as a float's, and round it. This squares and multiplies."""
    if x.dtype.kind not in "biu":
        return graph.op("Pow", graph.wide(x), graph.wide(y))
    known = graph.arrays[y.name].ravel().tolist() if y.name in graph.arrays else []
    is_known = bool(known) and min(known) >= 0
    bits = int(max(known)).bit_length() if is_known else 8 * y.dtype.itemsize
    x, y = graph.wide(x), graph.wide(y)
    result = graph.value(1, x.dtype)
    if not is_known:
        signs = graph.unwrapped(graph.op("Neg", graph.cast(graph.test("Less", y, 0), int64)))
        ones = graph.move("Gather", graph.vector([1]), signs, label="an integer's exponent is negative")
        result = graph.cast(ones, x.dtype)
    for _ in range(max(bits, 1)):
        half = graph.op("Div", y, 2)
        bit = graph.op("Sub", y, graph.op("Mul", half, 2))
        result = graph.op("Mul", result, graph.op("Add", graph.op("Mul", graph.op("Sub", x, 1), bit), 1))
        x, y = graph.op("Mul", x, x), half
    return result


def _negative(graph: Graph, x: Value) -> Value:
    return graph.op("Sub", 0, graph.wide(x)) if x.dtype.kind == "u" else graph.op("Neg", graph.wide(x))


def _sigmoid(graph: Graph, x: Value) -> Value:
    """Runtimes approximate Sigmoid with an absolute error, which a logarithm after it would blow up."""
    small = graph.op("Exp", graph.op("Neg", graph.op("Abs", x)))
    top = graph.op("Where", graph.test("Less", x, 0), small, 1)
    return graph.op("Div", top, graph.op("Add", small, 1))


def _gelu(graph: Graph, x: Value, approximate: bool) -> Value:
    if approximate:
        factor = graph.op("Add", graph.op("Mul", graph.op("Mul", x, x), 0.044715), 1)
        odd = graph.op("Tanh", graph.op("Mul", graph.op("Mul", x, math.sqrt(2 / math.pi)), factor))
    else:
        odd = graph.op("Erf", graph.op("Div", x, math.sqrt(2)))
    return graph.op("Mul", graph.op("Mul", x, graph.op("Add", odd, 1)), 0.5)


def _cast(graph: Graph, x: Value, dtype: DType) -> Value:
    return graph.cast(x, dtype)


TRANSLATIONS: dict[str, Translation] = {
    "add": _plain("Add"),
    "subtract": _plain("Sub"),
    "multiply": _plain("Mul"),
    "divide": _plain("Div"),
    "floor_divide": lambda graph, x, y: _divmod(graph, x, y)[0],
    "remainder": lambda graph, x, y: _divmod(graph, x, y)[1],
    "pow": _power,
    "maximum": _plain("Max"),
    "minimum": _plain("Min"),
    "where": lambda graph, condition, x, y: graph.op("Where", condition, graph.wide(x), graph.wide(y)),
    "negative": _negative,
    "abs": _plain("Abs"),
    "exp": _plain("Exp"),
    "log": _plain("Log"),
    "sqrt": _plain("Sqrt"),
    "sin": _plain("Sin"),
    "cos": _plain("Cos"),
    "tanh": _plain("Tanh"),
    "sigmoid": _sigmoid,
    "relu": _plain("Relu"),
    "gelu": _gelu,
    "cast": _cast,
    "copy": _cast,
    "equal": _comparison("Equal"),
    "not_equal": lambda graph, x, y: differs(graph, graph.wide(x), graph.wide(y)),
    "less_than": _comparison("Less"),
    "less_equal": _comparison("LessOrEqual"),
    "bitwise_and": _bitwise("And"),
    "bitwise_or": _bitwise("Or"),
    "bitwise_not": _bitwise("Not"),
}
