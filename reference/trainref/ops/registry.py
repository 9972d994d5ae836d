"""What an operator is, and the table of all of them.

`forward(*inputs, **attributes)` is a pure function, but for `assign`. Inputs are device arrays or scalars;
attributes are plain values that are known before any array is. A gradient rule, `rule(grad, out, *inputs,
**attributes)`, turns the output's gradient into one input's. It changes none of its arguments. It may leave
its result broadcast: autograd sums it down to the input's shape.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from trainref.device import Array

Rule: TypeAlias = Callable[..., Array]


@dataclass(frozen=True, slots=True)
class Operator:
    """A forward computation and how its gradient flows back."""

    name: str
    forward: Callable[..., Array]
    # The rule for the input at a position, or None where no gradient flows.
    rule_for: Callable[[int], Rule | None]
    # It only selects or rearranges values: it needs no wider type, and its output may view its first input.
    moves_data: bool = False


OPERATORS: dict[str, Operator] = {}


def register(operator: Operator) -> Operator:
    """Enter an operator in the table."""
    if operator.name in OPERATORS:
        raise ValueError(f"the operator {operator.name!r} is already defined")
    OPERATORS[operator.name] = operator
    return operator


def define(
    name: str, forward: Callable[..., Array], *rules: Rule | None, moves_data: bool = False
) -> Operator:
    """Register an operator whose leading inputs have these gradient rules."""
    return register(Operator(name, forward, dict(enumerate(rules)).get, moves_data))
