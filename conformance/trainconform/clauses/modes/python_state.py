"""The Python values that a captured model reads, such as a loss weight in its config."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from trainconform.backend import Array, GraphPart, GraphPlan
from trainconform.clause import Level, clause
from trainconform.clauses.modes.trials import plain_call, run_control
from trainconform.harness.expect import expect, same_values
from trainconform.harness.remote import Remote
from trainconform.harness.verdict import as_control, attempt, note
from trainconform.scenarios import mlp
from trainconform.scenarios.graphs.driver import ModelDriver, ModelMode, eager_control
from trainconform.scenarios.graphs.values import batch, expect_close

_global_factor = 1.0
# More than the calls that a compiler may run eagerly at first.
_DRAWS = 12


class _NumberFactor:
    """A product of Python numbers. `change` doubles one at a time, and yields where it is stored."""

    of_class = 1.0

    def __init__(self) -> None:
        global _global_factor
        _global_factor = _NumberFactor.of_class = self.beta = 1.0
        self.config, self.args, self.factors = {"beta": 1.0}, Namespace(beta=1.0), [1.0]

    def __call__(self) -> float:
        held: float = self.beta * self.config["beta"] * self.args.beta * self.factors[0]
        return held * self.of_class * _global_factor

    def change(self) -> Iterator[str]:
        global _global_factor
        self.beta = 2.0
        yield "an attribute"
        self.config["beta"] = 2.0
        yield "a dict's item"
        self.args.beta = 2.0
        yield "a namespace's attribute"
        self.factors[0] = 2.0
        yield "a list's item"
        _NumberFactor.of_class = 2.0
        yield "a class attribute"
        _global_factor = 2.0
        yield "a global"


class _ArrayFactor:
    def __init__(self) -> None:
        self.values = np.ones(1, np.float32)

    def __call__(self) -> Array:
        return self.values

    def change(self) -> Iterator[str]:
        self.values[0] = 2.0
        yield "a NumPy array's element"


class _RandomFactor:
    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)

    def __call__(self) -> float:
        return float(self.generator.uniform(1, 2))


def _unless_refused(mode: ModelMode, what: str, call: Callable[[], Array]) -> Array | None:
    if mode == ModelMode.EAGER:
        return call()
    found, error = attempt(call)
    if error is not None:
        note(f"graph mode refuses {what}, with {type(error).__name__}")
    return found


def _outputs(model: ModelDriver, what: str) -> Array | None:
    """None if graph mode raises."""
    inputs, _ = batch(model.plan, 0)
    with model.under_test("the call"):
        return _unless_refused(model.mode, what, lambda: model.forward_ungraded(inputs))


def _in_use(model: ModelDriver, factor: float | Array, what: str) -> bool:
    """False if graph mode raises. Otherwise the outputs must be scaled by `factor`."""
    inputs, _ = batch(model.plan, 0)
    if (found := _outputs(model, what)) is not None:
        expect_close(
            found, mlp.outputs(model.plan.net, model.plan.net.weights(), inputs) * factor, "the outputs"
        )
    return found is not None


def _built(graph: GraphPart, mode: ModelMode, plan: GraphPlan, what: str) -> ModelDriver | None:
    """None if the capture raises."""
    model = ModelDriver.build(graph, plan)
    if mode == ModelMode.EAGER:
        return model
    captured = ModelDriver(graph, mode, True, plan, None)
    with captured.scenario("a model is captured"), captured.under_test("the capture"):
        captured.native = _unless_refused(mode, what, lambda: graph.capture(model.native))
    return None if captured.native is None else captured


def _changing(model: ModelDriver, state: _NumberFactor | _ArrayFactor) -> None:
    for where in state.change():
        with model.scenario(f"{where} is changed after the first calls"):
            if _in_use(model, state(), f"a change of {where}"):
                # Warm up again, so that the next change meets a compiled graph.
                model.stays_in_python(lambda: _outputs(model, "a repeated call"))


def _settings_in(graph: GraphPart, mode: ModelMode) -> None:
    state = _NumberFactor()
    with as_control("a model that reads Python numbers fails before any change", see="modes.same-results"):
        model = ModelDriver.build(graph, GraphPlan(factor=state), mode, graded=mode == ModelMode.GRAPH)
        plain_call(model)
        model.require_mode()
    _changing(model, state)


def _array_in(graph: GraphPart, mode: ModelMode) -> None:
    state, what = _ArrayFactor(), "a model that reads a NumPy array"
    if (model := _built(graph, mode, GraphPlan(factor=state), what)) is None:
        return
    with model.scenario(what):
        if not _in_use(model, 1.0, what):
            return
    model.stays_in_python(lambda: _outputs(model, what))
    _changing(model, state)


def _generator_in(graph: GraphPart, mode: ModelMode) -> None:
    what = "a model that draws from its own NumPy generator"
    if (model := _built(graph, mode, GraphPlan(factor=_RandomFactor()), what)) is None:
        return
    with model.scenario(what):
        calls = (_outputs(model, what) for _ in range(_DRAWS))
        for number, (before, found) in enumerate(pairwise(calls), start=2):
            if before is None or found is None:
                return
            is_new = not same_values(before, found)
            expect(is_new, f"the outputs of call {number}", "a new draw", "those of the call before")


def _in_each_mode(graph: GraphPart, *trials: Callable[[GraphPart, ModelMode], None]) -> None:
    run_control(graph, GraphPlan(), plain_call)
    with eager_control():
        for trial in trials:
            trial(graph, ModelMode.EAGER)
    for trial in trials:
        trial(graph, ModelMode.GRAPH)


@clause(
    "modes.sees-python-state",
    Level.STRICT,
    source="torch.compile's guards; paddle.jit.to_static",
    cost="An annealed loss weight or temperature keeps its first value, or every step gets the same noise.",
    cure="Guard on the Python values that the capture read, and recapture or raise when they change.",
)
def sees_python_state(graph: Remote[GraphPart]) -> None:
    """If a Python value that the model reads changes after capture, the change takes effect or the call
    raises.

    The model scales its outputs by numbers from an attribute, a dict, a namespace, a list, a class attribute
    and a global, and each is changed in turn. So is an element of a NumPy array, and a model's own NumPy
    generator must give a new number at each call; these two may also be rejected at capture. Falling back to
    eager mode after a change is allowed. A note lists each rejection.
    """
    # Separate processes, since a compiler may limit how often one function is recompiled.
    graph.call(_in_each_mode, _settings_in)
    graph.call(_in_each_mode, _array_in, _generator_in)
