"""Runs a trial on a model in eager mode, as the control, and in graph mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from trainconform.backend import GraphPart, GraphPlan
from trainconform.harness.verdict import Violation, as_control
from trainconform.scenarios.graphs.driver import ModelDriver, ModelMode, eager_control
from trainconform.scenarios.graphs.values import batch

T = TypeVar("T")


def run_trial(
    part: GraphPart, plan: GraphPlan, mode: ModelMode, trial: Callable[[ModelDriver], T], graded: bool = True
) -> T:
    runner = ModelDriver.build(part, plan, mode, graded)
    result = trial(runner)
    runner.require_mode()
    return result


def run_control(part: GraphPart, plan: GraphPlan, trial: Callable[[ModelDriver], T]) -> T:
    with eager_control():
        return run_trial(part, plan, ModelMode.EAGER, trial, graded=False)


def plain_call(model: ModelDriver) -> None:
    inputs, _ = batch(model.plan, 0)
    with model.scenario("a plain call"):
        model.expect_outputs(inputs)


@contextmanager
def unless_any_graph_fails(
    part: GraphPart, trial: Callable[[ModelDriver], object] = plain_call
) -> Iterator[None]:
    """Keeps a violation only if a simple model works in graph mode. Checking that costs a capture."""
    try:
        yield
    except Violation:
        with as_control("even a simple model fails in graph mode", see="modes.same-results"):
            run_trial(part, GraphPlan(), ModelMode.GRAPH, trial)
        raise


def run_in_both_modes(part: GraphPart, plan: GraphPlan, trial: Callable[[ModelDriver], T]) -> tuple[T, T]:
    """Returns the trial's result in eager mode, which is the control, and in graph mode."""
    eager = run_control(part, plan, trial)
    with unless_any_graph_fails(part):
        return eager, run_trial(part, plan, ModelMode.GRAPH, trial)
