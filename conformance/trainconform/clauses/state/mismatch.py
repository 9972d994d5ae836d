"""A state dict that does not fit its model."""

from functools import partial
from typing import Any

import numpy as np

from trainconform.backend import Arrays, StatePart, Unsupported
from trainconform.clause import Level, clause
from trainconform.clauses.state.models import loadable_model, tensors_of, values_of
from trainconform.harness.expect import brief, expect, expect_same_bits
from trainconform.harness.notices import Notices, news, wording
from trainconform.harness.verdict import attempt, messages_of, scenario, under_test
from trainconform.scenarios.both_modes import Mode, in_both_modes


def _invalid_states(state: StatePart, values: Arrays, key: str) -> dict[str, dict[str, Any]]:
    rest = {name: value for name, value in values.items() if name != key}
    longer = np.ones((values[key].shape[0] + 1, *values[key].shape[1:]), values[key].dtype)
    invalid = {"is missing": rest, "has a wrong shape": values | {key: longer}}
    # One that NumPy would broadcast.
    invalid["has length 1"] = values | {key: np.ones(1, values[key].dtype)}
    return {problem: tensors_of(state, arrays) for problem, arrays in invalid.items()}


@clause(
    "state.mismatch-reported",
    Level.CORE,
    source="Paddle, Layer.set_state_dict; torch, Module.load_state_dict",
    cost="Part of the model silently keeps its random initial weights.",
    cure="Compare keys and shapes before copying, and name each that differs.",
)
@in_both_modes
def mismatch_reported(state: StatePart, mode: Mode) -> None:
    """Loading a state dict reports a missing key or a wrong shape by name.

    The name may be in an exception, a warning, a log record, printed text or the return value, as long as a
    valid load does not report the same. One of the wrong shapes would broadcast.
    """
    model = loadable_model(state, mode)
    values = values_of(state, model.state())
    key = list(values)[-1]
    other, notices = model.with_other_weights(), Notices()
    usual_result, usual_output = wording(repr(other.load(tensors_of(state, values)))), notices.text()
    for problem, invalid in _invalid_states(state, values, key).items():
        other, notices = model.with_other_weights(), Notices()
        with scenario(f"{key} {problem}"), under_test("loading the state"):
            returned, error = attempt(partial(other.load, invalid))
            output = " ".join([messages_of(error), news(notices.text(), usual_output)]).strip()
            named = key in output or (key in repr(returned) and wording(repr(returned)) != usual_result)
            expect(named, "what the load says", f"the name {key}", brief(output) if output else "nothing")


@clause(
    "state.rejected-load-changes-nothing",
    Level.STRICT,
    source="Paddle, Layer.set_state_dict; torch, Module.load_state_dict",
    cost="Code that catches the error continues with a mix of two models.",
    cure="Validate all tensors before copying any.",
)
@in_both_modes
def rejected_load_changes_nothing(state: StatePart, mode: Mode) -> None:
    """A load that raises leaves every tensor unchanged.

    The first key, and then the last, is missing or has a wrong shape or dtype. The result is `unsupported` if
    none of these raises.
    """
    source = loadable_model(state, mode)
    values = values_of(state, source.state())
    rejected = False
    for key in (next(iter(values)), list(values)[-1]):
        invalid = _invalid_states(state, values, key)
        for dtype in [name for name in ("float64", "int32") if name in state.dtypes]:
            invalid[f"is {dtype}"] = tensors_of(state, values | {key: values[key].astype(dtype)})
        for problem, tensors in invalid.items():
            model = source.with_other_weights()
            before, outputs = model.read(), model.graph_outputs()
            with scenario(f"{key} {problem}"), under_test("loading the state"):
                _, error = attempt(partial(model.load, tensors))
                if error is not None:
                    rejected = True
                    expect_same_bits(
                        model.read(), before, f"weights after the load raised {type(error).__name__}"
                    )
                    model.expect_outputs(outputs, f"outputs after the load raised {type(error).__name__}")
    if not rejected:
        raise Unsupported(
            "the framework rejected none of the bad states, so there is no rejected load to check",
            lacking_in="neither",
        )
