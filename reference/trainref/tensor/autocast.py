"""Mixed precision: which type each operator computes in, inside a thread's `auto_cast` block.

The casts are ordinary operator calls. So a program records them, and a gradient comes back in the type of the
tensor that it belongs to.
"""

import difflib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

import numpy as np

from trainref.arguments import flag
from trainref.device import DType, DTypeLike, as_dtype, is_half
from trainref.device.dtypes import float32

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_WHITE = frozenset({"matmul"})
# Their results outgrow float16, or are sums of many terms.
_BLACK = frozenset({
    *("exp", "log", "pow", "square", "sum", "mean", "softmax", "log_softmax"),
    *("layer_norm", "batch_norm", "cross_entropy", "mse_loss"),
})  # fmt: skip
# These follow their inputs, unless a custom list names them.
_GRAY = frozenset({
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "max", "min"),
    *("abs", "sqrt", "sin", "cos", "tanh", "sigmoid", "relu", "gelu", "dropout"),
})  # fmt: skip
_ALL = _WHITE | _BLACK | _GRAY
# Paddle's names for the same operators. A matrix product may run as either of two, so they share an entry.
_ALIASES = {
    **dict.fromkeys(("linear", "linear_v2", "matmul_v2", "mul"), "matmul"),
    **{f"reduce_{name}": name for name in ("sum", "mean", "max", "min")},
    "elementwise_add": "add",
    "elementwise_sub": "subtract",
    "elementwise_mul": "multiply",
    "elementwise_div": "divide",
    "elementwise_pow": "pow",
    "softmax_with_cross_entropy": "cross_entropy",
}


@dataclass(frozen=True)
class Policy:
    """Operators in `white` compute in `dtype`, and those in `black` in float32."""

    dtype: DType
    white: frozenset[str] = field(repr=False)
    black: frozenset[str] = field(repr=False)

    def dtype_for(self, name: str) -> DType | None:
        name = _ALIASES.get(name, name)
        return self.dtype if name in self.white else float32 if name in self.black else None


class _Current(threading.local):
    def __init__(self) -> None:
        self.policy: Policy | None = None
        self.outer: list[Policy | None] = []


current = _Current()


class auto_cast:  # noqa: N801 - Paddle's name
    """Compute in mixed precision in this thread, in a `with` block or a function decorated `@auto_cast()`.

    At "O1" and "O2", matrix products are in `dtype`; losses, softmax, norms, sums and powers are in float32;
    and the rest follow their inputs. "OD" has no float32 list, and "O0" is off. At "O2" without
    `use_promote`, the rest are in `dtype` too. float64 and integers are never cast.
    """

    def __init__(
        self,
        enable: bool = True,
        custom_white_list: Iterable[str] | None = None,
        custom_black_list: Iterable[str] | None = None,
        level: str = "O1",
        dtype: DTypeLike = "float16",
        use_promote: bool = True,
    ) -> None:
        if callable(enable):
            raise TypeError("auto_cast is called first, then applied: write @auto_cast()")
        level = str(level).upper()
        if level not in ("O0", "OD", "O1", "O2"):
            raise ValueError(f"level is {level!r}; expected 'O0', 'OD', 'O1' or 'O2'")
        white = _names("custom_white_list", custom_white_list)
        black = _names("custom_black_list", custom_black_list)
        if white & black:
            raise ValueError(f"{sorted(white & black)} are in both custom_white_list and custom_black_list")
        black |= frozenset() if level == "OD" else _BLACK - white
        white |= (_WHITE if flag("use_promote", use_promote) or level != "O2" else _ALL) - black
        is_on = flag("enable", enable) and level != "O0"
        self._policy = Policy(half_dtype(dtype), white, black) if is_on else None

    def __enter__(self) -> None:
        current.outer.append(current.policy)
        current.policy = self._policy

    def __exit__(self, *exception: object) -> None:
        current.policy = current.outer.pop()

    def __call__(self, function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("auto_cast cannot decorate a generator or coroutine; use `with auto_cast():`")

        @functools.wraps(function)
        def in_mixed_precision(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            with self:
                return function(*args, **kwargs)

        return in_mixed_precision


@contextmanager
def using(policy: Policy | None) -> Iterator[None]:
    outer, current.policy = current.policy, policy
    try:
        yield
    finally:
        current.policy = outer


@contextmanager
def suspended() -> Iterator[None]:
    """Cast nothing inside, but still leave overflows for the loss scaler to find."""
    with using(None), np.errstate(all="ignore"):
        yield


def warn_if_on(what: str) -> None:
    """Say so where a block cannot have the effect that it asks for."""
    if current.policy is not None:
        warnings.warn(
            f"auto_cast has no effect on {what}, which keeps the dtypes that it was recorded with. "
            "Record it under auto_cast instead, and run it outside.",
            stacklevel=3,
        )


def half_dtype(dtype: DTypeLike) -> DType:
    try:
        if is_half(found := as_dtype(dtype)):
            return found
    except TypeError:
        pass
    raise ValueError(f"mixed precision needs the dtype 'float16' or 'bfloat16', found {dtype!r}")


def _names(argument: str, given: Iterable[str] | None) -> frozenset[str]:
    if given is None:
        return frozenset()
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{argument} must be a list or set of operator names, found {given!r}")
    names = frozenset(_ALIASES.get(name, name) for name in given)
    for name in sorted(map(str, names - _ALL)):
        nearest = difflib.get_close_matches(name, sorted(_ALL), n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"The operators are {sorted(_ALL)}"
        raise ValueError(f"{argument} has the unknown operator {name!r}. {hint}")
    return names
