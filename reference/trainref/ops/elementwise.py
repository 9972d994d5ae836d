"""Operators that work element by element and broadcast their inputs. `g` is the output's gradient."""

import numpy as np

from trainref.device import CPU, Array, device_at, device_of, rows, to_device, xp
from trainref.ops.registry import define

ADD = define("add", rows.add, lambda g, out, x, y: g, lambda g, out, x, y: g)
SUBTRACT = define("subtract", lambda x, y: x - y, lambda g, out, x, y: g, lambda g, out, x, y: -g)
MULTIPLY = define(
    "multiply", rows.multiply, lambda g, out, x, y: rows.multiply(g, y), lambda g, out, x, y: g * x
)
DIVIDE = define("divide", lambda x, y: x / y, lambda g, out, x, y: g / y, lambda g, out, x, y: -g * out / y)


def _divmod(x: Array, y: Array) -> tuple[Array, Array]:
    """Python's divmod. CuPy rounds a float quotient first, so that 1 // 0.1 is 10 and 1e10 % 3 is 0."""
    module = xp(x, y)
    if module is np or x.dtype.kind != "f":
        return x // y, x % y
    rest = module.fmod(x, y)
    is_wrapped = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = module.rint((x - rest) / y) - is_wrapped
    return module.where(module.asarray(y) == 0, x / y, quotient), module.copysign(
        module.where(is_wrapped, rest + y, rest), y
    )


FLOOR_DIVIDE = define("floor_divide", lambda x, y: _divmod(x, y)[0])
REMAINDER = define(
    "remainder",
    lambda x, y: _divmod(x, y)[1],
    lambda g, out, x, y: g,
    lambda g, out, x, y: -g * _divmod(x, y)[0],
)


def _power(x: Array, y: Array) -> Array:
    """CuPy gives 0 for an integer to a negative power, where NumPy raises."""
    result = x**y
    if result.dtype.kind == "i" and (device := device_of(result)) is not CPU and result.size:
        if isinstance(y, device.xp.ndarray):
            device.check_indices(y < 0, range(1), _negative_power)
        elif y < 0:
            raise _negative_power(y)
    return result


def _negative_power(_: int) -> ValueError:
    return ValueError("Integers to negative integer powers are not allowed.")


# The comparisons keep 0 ** 0 and 0 ** y from giving NaN gradients.
POW = define(
    "pow",
    _power,
    lambda g, out, x, y: g * y * x ** (y - (y != 0)),
    lambda g, out, x, y: g * out * xp(x).log(x + (x == 0)),
)

# At a tie the second input gets the gradient.
MAXIMUM = define(
    "maximum",
    lambda x, y: xp(x, y).maximum(x, y),
    lambda g, out, x, y: g * (x > y),
    lambda g, out, x, y: g * (x <= y),
)
MINIMUM = define(
    "minimum",
    lambda x, y: xp(x, y).minimum(x, y),
    lambda g, out, x, y: g * (x < y),
    lambda g, out, x, y: g * (x >= y),
)
WHERE = define(
    "where",
    lambda condition, x, y: xp(condition).where(condition, x, y),
    None,
    lambda g, out, condition, x, y: xp(condition).where(condition, g, 0),
    lambda g, out, condition, x, y: xp(condition).where(condition, 0, g),
)


def _sigmoid(x: Array) -> Array:
    small = xp(x).exp(-abs(x))  # never overflows
    return xp(x).where(x >= 0, 1, small) / (1 + small)


NEGATIVE = define("negative", lambda x: -x, lambda g, out, x: -g)
ABS = define("abs", abs, lambda g, out, x: g * xp(x).sign(x))
EXP = define("exp", lambda x: xp(x).exp(x), lambda g, out, x: g * out)
LOG = define("log", lambda x: xp(x).log(x), lambda g, out, x: g / x)
SQRT = define("sqrt", lambda x: xp(x).sqrt(x), lambda g, out, x: g / (2 * out))
SIN = define("sin", lambda x: xp(x).sin(x), lambda g, out, x: g * xp(x).cos(x))
COS = define("cos", lambda x: xp(x).cos(x), lambda g, out, x: -g * xp(x).sin(x))
TANH = define("tanh", lambda x: xp(x).tanh(x), lambda g, out, x: g * (1 - out * out))
SIGMOID = define("sigmoid", _sigmoid, lambda g, out, x: g * out * (1 - out))
CAST = define("cast", lambda x, dtype: x.astype(dtype), lambda g, out, x, dtype: g, moves_data=True)

TO_DEVICE = define(
    "to_device",
    lambda x, place: to_device(x, device_at(place)),
    lambda g, out, x, place: to_device(g, device_of(x)),
    moves_data=True,
)

EQUAL = define("equal", lambda x, y: x == y)
NOT_EQUAL = define("not_equal", lambda x, y: x != y)
LESS_THAN = define("less_than", lambda x, y: x < y)
LESS_EQUAL = define("less_equal", lambda x, y: x <= y)
BITWISE_AND = define("bitwise_and", lambda x, y: x & y)
BITWISE_OR = define("bitwise_or", lambda x, y: x | y)
BITWISE_NOT = define("bitwise_not", lambda x: ~x)
