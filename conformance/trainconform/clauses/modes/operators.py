"""Single operators in both modes: their values, and their errors for bad arguments."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from trainconform.backend import Array, GraphPart, GraphPlan, Unsupported
from trainconform.backend.part import absent
from trainconform.clause import Level, clause
from trainconform.clauses.modes.operator_table import OperatorCase, OperatorTable, cases, operators_of
from trainconform.clauses.modes.trials import plain_call, run_control, run_trial, unless_any_graph_fails
from trainconform.harness.expect import expect
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import Violation, as_control, attempt, note
from trainconform.scenarios.graphs.driver import GraphDriver, ModelDriver, ModelMode
from trainconform.scenarios.graphs.values import ROWS, expect_close

_MODES = (ModelMode.EAGER, ModelMode.GRAPH)


def _results(table: OperatorTable, listed: Sequence[OperatorCase]) -> list[Array]:
    label = str(listed[0]) if len(listed) == 1 else f"{len(listed)} operators in one function"
    with table.scenario(label), table.under_test("the call"):
        return table.run(listed)


def _expect_values(table: OperatorTable, listed: Sequence[OperatorCase], results: Sequence[Array]) -> None:
    for case, found in zip(listed, results, strict=True):
        expected = case.expected()
        with table.scenario(str(case)):
            if expected.dtype.kind == "f":
                expect(found.dtype == np.float32, "the result's dtype", "float32", str(found.dtype))
            else:
                expect(found.dtype.kind in "iu", "the result's dtype", "an integer", str(found.dtype))
            expect_close(found, expected, "the result")


def _working_table(graph: GraphPart, mode: ModelMode, names: Sequence[str]) -> OperatorTable:
    first, second = ([cases(seed)[name] for name in names] for seed in range(2))
    table = OperatorTable(graph, mode, first)
    try:
        results = _results(table, first)
    except Violation:
        for case in first:  # to name the one that raises
            _results(OperatorTable(graph, mode, [case]), [case])
        raise
    _expect_values(table, first, results)
    table.require_mode_of(lambda: table.run(first))
    _expect_values(table, second, _results(table, second))
    return table


@clause(
    "modes.operator-outputs",
    Level.CORE,
    source="Paddle, OpTest.check_output, as test_api_eager_dygraph calls it",
    cost="An operator, and every model that uses it, gives different results in one mode.",
    cure="Look for separate kernels or an inexact rewrite: an approximate gelu, a softmax that overflows, a "
    "dropped axis.",
)
def operator_outputs(graph: GraphPart) -> None:
    """Common operators give NumPy's values, shapes and dtypes in both modes.

    Up to 31 operators run as one function on two sets of float32 inputs, with broadcasting, negative axes and
    logits near 100. Results must be within 5e-5 of the largest element. A note lists the operators that the
    adapter lacks.
    """
    operators = operators_of(graph)
    if not operators:
        raise absent("graph.operators")
    if lacking := [name for name in cases(0) if name not in operators]:
        note(f"operators that the adapter lacks: {', '.join(lacking)}")
    for mode in _MODES:
        _working_table(graph, mode, [name for name in cases(0) if name in operators])


def _expect_refusal(driver: GraphDriver, label: str, call: Callable[[], object]) -> None:
    with driver.scenario(label):
        with driver.under_test("the call"):
            _, error = attempt(call)
        expect(error is not None, "the call", "an exception", "it returns a result")


def _wrong_width(model: ModelDriver) -> None:
    plain_call(model)
    model.require_mode()
    width = model.plan.net.sizes[0]
    # One feature too many; a width that would broadcast; and the same number of elements as before.
    for shape in ((ROWS, width + 1), (ROWS, 1), (ROWS // 2, width * 2)):
        inputs = np.ones(shape, np.float32)
        label = f"a model for {width} features gets {list(shape)} after a good call"
        _expect_refusal(model, label, partial(model.forward_ungraded, inputs))
    plain_call(model)


def _bad_cases() -> list[OperatorCase]:
    good, ones = cases(0), partial(np.ones, dtype=np.float32)
    return [
        replace(good["add"], tensors=(ones((3, 4, 5)), ones(4))),
        replace(good["matmul"], tensors=(ones((3, 4, 5)), ones((6, 2)))),
        replace(good["reshape"], options=((7, 9),)),
        replace(good["softmax"], options=(2,)),
        replace(good["max_pool2d"], options=(-2,)),
    ]


def _bad_operator_calls(graph: GraphPart, mode: ModelMode, bad: Sequence[OperatorCase]) -> None:
    good = [cases(0)[case.name] for case in bad]
    with as_control(f"good arguments fail in {mode}", see="modes.operator-outputs"):
        table = _working_table(graph, mode, [case.name for case in good])
    for position, case in enumerate(bad):
        if case.options == good[position].options:
            # A wrong shape goes to the warmed-up function, which may have stopped checking shapes.
            call = partial(table.run, [*good[:position], case, *good[position + 1 :]])
        else:
            call = partial(OperatorTable(graph, mode, [case]).run, [case])
        _expect_refusal(table, str(case), call)


def _on_a_model(graph: GraphPart) -> None:
    run_control(graph, GraphPlan(), plain_call)
    run_trial(graph, GraphPlan(), ModelMode.EAGER, _wrong_width)
    with unless_any_graph_fails(graph):
        run_trial(graph, GraphPlan(), ModelMode.GRAPH, _wrong_width)


def _on_operators(graph: GraphPart) -> None:
    tried: list[str] = []
    try:
        operators = operators_of(graph)
        if bad := [case for case in _bad_cases() if case.name in operators]:
            for mode in _MODES:
                _bad_operator_calls(graph, mode, bad)
        tried = [case.name for case in bad]
    except Unsupported as reason:
        note(str(reason))
    if lacking := [case.name for case in _bad_cases() if case.name not in tried]:
        note(f"operators not tried in both modes: {', '.join(lacking)}")


@clause(
    "modes.bad-arguments",
    Level.CORE,
    source="Paddle, test_error_api of the pooling operators",
    cost="A mistake that raises in eager mode returns numbers or crashes the process in graph mode.",
    cure="Check shapes against the graph at every call, not only at capture or in eager wrappers.",
)
def bad_arguments(graph: Remote[GraphPart]) -> None:
    """A wrong shape or a bad argument raises in both modes.

    After a valid call, a model gets inputs of three wrong widths, and must then still work. If the adapter
    has them, `add` and `matmul` get incompatible shapes, `reshape` a wrong size, `softmax` an out-of-range
    axis and `max_pool2d` a negative size. Any exception counts, up to the point where the result is read.
    """
    # Separate processes, so that a failed call in one half cannot break the other's control.
    graph.call(_on_a_model)
    graph.call(_on_operators)
