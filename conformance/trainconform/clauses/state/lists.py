"""A list of parameters as part of a model."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from trainconform.backend import StatePart
from trainconform.clause import Level, clause
from trainconform.clauses.state.models import state_of, values_of
from trainconform.harness.expect import checked_array, expect_equal
from trainconform.harness.verdict import scenario, under_test
from trainconform.scenarios.both_modes import Mode, in_both_modes

_UPSTREAM = "Paddle, test_paramter_list"


def _parameter(state: StatePart, number: int) -> Any:
    return state.parameter(np.full(2, number, np.float32))


def _list_of(state: StatePart, numbers: Iterable[int]) -> Any:
    return state.parameter_list([_parameter(state, number) for number in numbers])


def _numbers(arrays: Iterable[object]) -> list[int]:
    return [round(float(checked_array(array, "a parameter's value or gradient").flat[0])) for array in arrays]


def _expect_entries(state: StatePart, parameters: Any, expected: list[int]) -> None:
    expect_equal(len(parameters), len(expected), "its length")
    expect_equal(_numbers(state.array(parameter) for parameter in parameters), expected, "its entries")
    saved = values_of(state, state_of(state, parameters))
    expect_equal(sorted(_numbers(saved.values())), sorted(expected), "values in its state dict")


def _gradients(state: StatePart, parameters: Any, mode: Mode) -> list[int]:
    gradients = (state.captured_square_gradients if mode.graph else state.square_gradients)(parameters)
    return sorted(_numbers(each for each in gradients if each is not None))


def _expect_gradients(state: StatePart, parameters: Any, entries: list[int], mode: Mode) -> None:
    gradients = _gradients(state, parameters, mode)
    expect_equal(gradients, sorted(2 * entry for entry in entries), "gradients of the sum of squares")


@clause(
    "state.parameter-list",
    Level.CORE,
    source=_UPSTREAM,
    cost="A parameter is never trained or never saved.",
    cure="Register appended parameters as the constructor does, and order them numerically.",
)
@in_both_modes
def parameter_list(state: StatePart, mode: Mode) -> None:
    """A parameter list keeps its length and order through append and replace, gives each entry its own key,
    and computes each entry's gradient.

    The list has 11 entries, so that the indices reach two digits. Gradients are computed before the
    replacement. A graph is captured only after the list has changed.
    """
    _gradients(state, _list_of(state, [1]), mode)
    expected = list(range(1, 12))
    with scenario("a list of 11 parameters; one is appended"), under_test("using the list"):
        parameters = _list_of(state, expected)
        parameters.append(_parameter(state, 30))
        expected.append(30)
        _expect_entries(state, parameters, expected)
        _expect_gradients(state, parameters, expected, mode)
    with scenario("a list of 12 parameters; the third is replaced"), under_test("using the list"):
        parameters[2] = _parameter(state, 20)
        expected[2] = 20
        _expect_entries(state, parameters, expected)


@clause(
    "state.replaced-parameter",
    Level.CORE,
    source=_UPSTREAM,
    cost="The entry has its new values, but is never trained again.",
    cure="Register the new parameter in place of the old one, instead of assigning into the old one.",
)
@in_both_modes
def replaced_parameter(state: StatePart, mode: Mode) -> None:
    """After an entry of a parameter list is replaced, every entry still gets its gradient."""
    _gradients(state, _list_of(state, [1]), mode)
    with scenario("a list of 3 parameters; the second is replaced"), under_test("using the list"):
        parameters = _list_of(state, [1, 2, 3])
        parameters[1] = _parameter(state, 20)
        _expect_gradients(state, parameters, [1, 20, 3], mode)
