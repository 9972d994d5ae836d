"""Exporting, loading and pruning graphs."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from trainconform.backend import Arrays, GraphPart, GraphPlan, Net
from trainconform.backend.part import AdapterError
from trainconform.clause import Level, clause
from trainconform.harness.expect import brief, expect, require
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import as_control, attempt, describe, messages_of, scenario, under_test
from trainconform.scenarios.graphs.driver import (
    COMPILER_SECONDS,
    ModelDriver,
    ModelMode,
    eager_control,
    with_batch_norm,
    with_dropout,
)
from trainconform.scenarios.graphs.exports import export, export_and_load, load, path_in
from trainconform.scenarios.graphs.values import batch

_BATCHES = {"on the example": 0, "on other inputs": 1}


def _expect_evaluation(model: ModelDriver, values: Arrays, where: str) -> None:
    for label, number in _BATCHES.items():
        inputs, _ = batch(model.plan, number)
        with model.scenario(f"{where}, {label}"):
            model.expect_outputs(inputs, values, training=False)


def _export(graph: GraphPart) -> tuple[GraphPlan, Arrays]:
    plan = with_batch_norm(graph, with_dropout(graph, GraphPlan(net=Net(seed=3))))
    model = ModelDriver.build(graph, plan)
    with eager_control():
        model.forward(batch(plan, 2)[0])  # which moves the running statistics
        model.evaluate()
        values = model.read()
        _expect_evaluation(model, values, "before the export")
        model.require_mode()
    export(model, "written")
    return plan, values


def _load(graph: GraphPart, plan: GraphPlan, values: Arrays) -> None:
    Path("written").rename("moved")
    loaded = load(graph, plan, "moved")
    _expect_evaluation(loaded, values, "in a new process")
    needs_python = loaded.stays_in_python(loaded.latest_call)
    with loaded.scenario("in a new process"):
        expect(
            not needs_python, "each call", "it runs a graph", "it runs the Python code of the model's class"
        )


@clause(
    "graph.export-round-trip",
    Level.CORE,
    source="Paddle, test_with_tensor; paddle.jit.save and jit.load; torch.export",
    cost="The deployed model differs from the trained one, or cannot be loaded.",
    cure="Export all weights and buffers, and the graph itself, not a reference to the model's class. Do "
    "not freeze in the example input or the training flag.",
)
def export_round_trip(graph: Remote[GraphPart]) -> None:
    """A model that is exported from an example input and loaded in a new process gives the same outputs.

    The model has dropout and updated running statistics, and is in evaluation mode. The folder is renamed
    before loading. The loaded model runs on the example and on other inputs of that shape, and must not run
    the model's Python code.
    """
    graph.call(_load, *graph.call(_export))


def _operations(graph: GraphPart, loaded: ModelDriver) -> Counter[str]:
    names: object = graph.exported_operators(loaded.native)
    if isinstance(names, str) or not (isinstance(names, Sequence) and all(isinstance(n, str) for n in names)):
        raise AdapterError(f"exported_operators() must return a sequence of strings; found {brief(names)}")
    return Counter(names)


@clause(
    "graph.prunes-unused",
    Level.PADDLE,
    source="Paddle, test_prune_graph",
    cost="The deployed model does useless work, and needs operators that its runtime may lack.",
    cure="Before writing, keep only the nodes that the outputs depend on.",
)
def prunes_unused(graph: GraphPart) -> None:
    """A branch that no output needs is not exported.

    A model that also computes an unused sine must export no more operations than one that does not, and give
    the same outputs. As a control, a model with an extra layer must list more operations.
    """
    with as_control("even a simple model cannot be exported and loaded", see="graph.export-round-trip"):
        plain = export_and_load(graph, GraphPlan(), "plain")
        _expect_evaluation(plain, plain.plan.net.weights(), "a plain model")
        deeper = export_and_load(graph, GraphPlan(net=Net(sizes=(4, 5, 5, 3))), "deeper")
    needed = _operations(graph, plain)
    require(
        _operations(graph, deeper).total() > needed.total(),
        "exported_operators() must list each operation, but lists no more for a model with one more layer",
    )
    branched = export_and_load(graph, GraphPlan(dead_branch=True), "branched")
    found, label = _operations(graph, branched), "its model computes a sine that no output needs"
    with branched.scenario(label):
        actual = f"{found.total()}, with {', '.join(found - needed)}"
        expect(found.total() <= needed.total(), "its operations", f"{needed.total()}, as without it", actual)
    _expect_evaluation(branched, branched.plan.net.weights(), label)


def _outcome(error: BaseException | None) -> str:
    return "it succeeds" if error is None else f"it raised {describe(error)}"


@clause(
    "graph.unused-input-refused",
    Level.PADDLE,
    source="Paddle, test_useless_feeded_var_names",
    cost="A deployed model requires an input that it ignores, and a wiring mistake goes unnoticed.",
    cure="After pruning, compare the declared inputs with those that the program reads.",
)
def unused_input_refused(graph: GraphPart) -> None:
    """Exporting a graph with an unused input raises a `ValueError` that names the input.

    As a control, the same sum of two inputs is exported without the third.
    """
    used, spare = ("left", "right"), "spare_input"
    with under_test("", COMPILER_SECONDS):
        graph.export_sum(used, used, path_in("control"))
    with scenario(f"{ModelMode.GRAPH}: the sum of two inputs is exported with a third, {spare}"):
        with under_test("the export", COMPILER_SECONDS):
            _, error = attempt(partial(graph.export_sum, ("left", spare, "right"), used, path_in("unused")))
        expect(isinstance(error, ValueError), "the export", "a ValueError", _outcome(error))
        expect(spare in messages_of(error), "the error", f"it names {spare}", _outcome(error))


@clause(
    "graph.not-a-program-refused",
    Level.PADDLE,
    source="Paddle, test_get_valid_program_error and test_load_vars_error",
    cost="A path or a list that is passed by mistake fails far from its cause, or the default program runs.",
    cure="Check the argument's type first.",
)
def not_a_program_refused(graph: GraphPart) -> None:
    """Passing anything other than a `Program` where one is expected raises a `TypeError`.

    Each call that the adapter lists gets a `Program`, and then a string, a number and a list.
    """
    Path("programs").mkdir()
    program, calls = graph.program_calls(str(Path("programs").absolute()))
    require(calls, "program_calls() must list at least one call")
    for name, call in calls.items():
        with under_test("", COMPILER_SECONDS):
            call(program)
        for other in ("program", 7, ["program"]):
            with scenario(f"{ModelMode.GRAPH}: {name} gets {other!r} for its Program"):
                with under_test("the call"):
                    _, error = attempt(partial(call, other))
                expect(isinstance(error, TypeError), "the call", "a TypeError", _outcome(error))
