"""Drives a graph part in one mode, names that mode in each violation, and checks that it is the mode in use.

A graph is a program that runs without the Python that described it. So the suite watches, with a profiler,
whether a call still reaches `mark_python`. A counter would not do: compilers replay side effects.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from enum import StrEnum
from types import FrameType
from typing import Any, TypeVar

from trainconform.backend import Array, Arrays, GraphPart, GraphPlan, Net, NotRun, Unsupported, mark_python
from trainconform.backend.part import AdapterError, check_supported
from trainconform.harness.expect import brief, checked_array, checked_arrays, require, same_bits
from trainconform.harness.verdict import Violation, as_control, attempt, note, scenario, under_test
from trainconform.scenarios.graphs.values import batch, expect_close, outputs_of

T = TypeVar("T")

COMPILER_SECONDS = 240.0
"""Any call in graph mode may start a compiler."""
DROPOUT = 0.25
WIDE = Net(sizes=(4, 5, 64))
"""Enough outputs that two dropout masks are never alike by chance."""
# Some compilers run the first few calls eagerly, to profile them.
_MOST_WARM_UP_CALLS = 10


class ModelMode(StrEnum):
    EAGER = "eager mode"
    GRAPH = "graph mode"
    LOADED = "loaded graph mode"


def reaches_python(call: Callable[[], object]) -> bool:
    reached = False

    def watch(frame: FrameType, event: str, _: object) -> None:
        nonlocal reached
        reached = reached or frame.f_code is mark_python.__code__

    outer = sys.getprofile()
    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(outer)
    return reached


class Driver:
    """Calls into the framework in one mode. With `judged` false, an exception is no violation."""

    def __init__(self, part: GraphPart, mode: ModelMode, judged: bool) -> None:
        self.part, self.mode, self._judged = part, mode, judged

    def trying(self, words: str) -> AbstractContextManager[None]:
        return scenario(f"{self.mode}: {words}")

    def doing(self, operation: str) -> AbstractContextManager[None]:
        seconds = 0.0 if self.mode == ModelMode.EAGER else COMPILER_SECONDS
        return under_test(f"{operation} in {self.mode}" if self._judged else "", seconds)

    def values_of(self, tensor: Any) -> Array:
        return checked_array(self.part.array(tensor), "what array() returns")

    def stays_in_python(self, call: Callable[[], object]) -> bool:
        """`call` must have been made before, so that no compiler runs under the profiler."""
        with self.trying("an earlier call is made again"), self.doing("the repeated call"):
            return all(reaches_python(call) for _ in range(_MOST_WARM_UP_CALLS))

    def require_mode_of(self, call: Callable[[], object]) -> None:
        if self.mode == ModelMode.EAGER:
            complaint = "in eager mode each call must run the forward code, which must call mark_python()"
            require(self.stays_in_python(call), complaint)
        elif self.stays_in_python(call):
            raise NotRun(
                f"graph mode ran the Python code at each of {_MOST_WARM_UP_CALLS} equal calls, so no graph "
                "was measured; capture it whole, and turn off the fallback to eager mode"
            )


class ModelDriver(Driver):
    """A model in one mode."""

    def __init__(self, part: GraphPart, mode: ModelMode, judged: bool, plan: GraphPlan, native: Any) -> None:
        super().__init__(part, mode, judged)
        self.plan, self.native = plan, native
        self.latest_call: Callable[[], Any] = lambda: None

    @classmethod
    def build(
        cls, part: GraphPart, plan: GraphPlan, mode: ModelMode = ModelMode.EAGER, judged: bool = False
    ) -> "ModelDriver":
        check_supported(part, plan)
        runner = cls(part, mode, judged, plan, part.build(plan))
        first = plan.net.weights()
        built = {name: value for name, value in runner.read().items() if name in first}
        require(same_bits(built, first), "read() of a new model must give net.weights()")
        if mode == ModelMode.GRAPH:
            with runner.trying("a model is captured"), runner.doing("the capture"):
                runner.native = part.capture(runner.native)
            require(runner.native is not None, "capture() must return the captured model")
        return runner

    def require_mode(self) -> None:
        """It repeats the latest call, which may train the model."""
        self.require_mode_of(self.latest_call)

    def _call(self, operation: str, call: Callable[[], T]) -> T:
        self.latest_call = call
        with self.doing(operation):
            return call()

    def read(self) -> Arrays:
        names = [*self.plan.net.weights(), *(["mean", "variance"] if self.plan.net.batch_norm else [])]
        return checked_arrays(self.part.read(self.native), names, "what read() returns")

    def set_training(self, training: bool) -> None:
        with self.doing(f"the switch to {'training' if training else 'evaluation'}"):
            self.part.set_training(self.native, training)

    def evaluate(self) -> None:
        """A model that does the same in training needs no evaluation mode."""
        try:
            self.set_training(False)
        except Unsupported:
            if self.plan.dropout or self.plan.net.batch_norm:
                raise

    def call(self, inputs: Array, no_grad: bool = False) -> tuple[Any, Array]:
        """The output tensor, and its values."""
        forward = self.part.forward_no_grad if no_grad else self.part.forward

        def call_and_read() -> tuple[Any, Array]:
            tensor = forward(self.native, inputs.copy())
            return tensor, self.values_of(tensor)

        return self._call("the call under no-grad" if no_grad else "the call", call_and_read)

    def forward(self, inputs: Array) -> Array:
        return self.call(inputs)[1]

    def gradients(self, inputs: Array, targets: Array) -> tuple[Array, dict[str, Array | None]]:
        returned: object = self._call(
            "the backward pass", lambda: self.part.gradients(self.native, inputs.copy(), targets.copy())
        )
        if not (isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)):
            raise AdapterError(f"gradients() must return outputs and a mapping; found {brief(returned)}")
        outputs, gradients = returned
        lacking = [name for name in self.plan.net.weights() if gradients.get(name, 0) is None]
        names = [name for name in self.plan.net.weights() if name not in lacking]
        found = checked_arrays(gradients, names, "the gradients that gradients() returns")
        return checked_array(outputs, "the outputs of gradients()"), {**dict.fromkeys(lacking), **found}

    def step(self, inputs: Array, targets: Array, rate: float) -> None:
        self._call("the update", lambda: self.part.step(self.native, inputs.copy(), targets.copy(), rate))

    def backward_reaches_weights(self, tensor: Any, may_refuse: bool) -> bool:
        """A gradient of zeros is none: some frameworks clear gradients that way."""
        with self.doing("the backward pass"):
            gradients, error = attempt(lambda: self.part.backward(self.native, tensor))
            if error is not None:
                if may_refuse:
                    return False
                raise error
        if not isinstance(gradients, Sequence):
            raise AdapterError(f"backward() must return a sequence; found {brief(gradients)}")
        return any(each is not None and checked_array(each, "a gradient").any() for each in gradients)


@contextmanager
def eager_control() -> Iterator[None]:
    """If eager mode is not as the protocol says, the model is not the one that the suite has in mind."""
    try:
        yield
    except Violation as violation:
        raise AdapterError(
            f"the control fails ({violation.scenario}). {violation.subject}: expected {violation.expected}; "
            f"actual: {violation.actual}"
        ) from None


def run_trial(
    part: GraphPart, plan: GraphPlan, mode: ModelMode, trial: Callable[[ModelDriver], T], judged: bool = True
) -> T:
    runner = ModelDriver.build(part, plan, mode, judged)
    result = trial(runner)
    runner.require_mode()
    return result


def run_control(part: GraphPart, plan: GraphPlan, trial: Callable[[ModelDriver], T]) -> T:
    with eager_control():
        return run_trial(part, plan, ModelMode.EAGER, trial, judged=False)


def plain_call(model: ModelDriver) -> None:
    inputs, _ = batch(model.plan, 0)
    with model.trying("a plain call"):
        expect_close(model.forward(inputs), outputs_of(model.plan, model.read(), inputs), "the outputs")


@contextmanager
def unless_any_graph_fails(
    part: GraphPart, trial: Callable[[ModelDriver], object] = plain_call
) -> Iterator[None]:
    """A violation stands if a plain model's graph works. That costs a capture, so it is tried only then."""
    try:
        yield
    except Violation:
        with as_control("a plain model fails in graph mode too", see="modes.same-results"):
            run_trial(part, GraphPlan(), ModelMode.GRAPH, trial)
        raise


def in_both_modes(part: GraphPart, plan: GraphPlan, trial: Callable[[ModelDriver], T]) -> tuple[T, T]:
    """What the trial gives in eager mode, which is the control, and in graph mode."""
    eager = run_control(part, plan, trial)
    with unless_any_graph_fails(part):
        return eager, run_trial(part, plan, ModelMode.GRAPH, trial)


def with_batch_norm(part: GraphPart, plan: GraphPlan) -> GraphPlan:
    """If the adapter can build that."""
    richer = replace(plan, net=replace(plan.net, batch_norm=True))
    try:
        part.build(richer)
    except Unsupported as reason:
        note(f"tried without batch normalization: {reason}")
        return plan
    return richer


def with_dropout(part: GraphPart, plan: GraphPlan) -> GraphPlan:
    """If the adapter can build that."""
    if "dropout" not in part.supports:
        note("tried without dropout, which the adapter does not support")
        return plan
    return replace(plan, dropout=DROPOUT)
