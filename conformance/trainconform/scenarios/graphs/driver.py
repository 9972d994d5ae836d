"""Drives a graph part in one mode, names that mode in each violation, and checks that it is really in use.

A graph runs without the Python code that described it, so a profiler checks whether a call still reaches
`mark_python`. A counter would not work, because compilers replay side effects.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from enum import StrEnum
from types import FrameType
from typing import Any, TypeVar

from trainconform.backend import Array, Arrays, GraphPart, GraphPlan, NotRun, Unsupported, mark_python
from trainconform.backend.part import AdapterError, check_supported
from trainconform.harness.expect import brief, checked_array, checked_arrays, require, to_numpy
from trainconform.harness.verdict import Violation, attempt, note, scenario, under_test
from trainconform.scenarios import mlp
from trainconform.scenarios.graphs.values import expect_close

T = TypeVar("T")

COMPILER_SECONDS = 240.0
"""Any call in graph mode may start a compiler."""
DROPOUT = 0.25
# Some compilers run the first few calls eagerly, to profile them.
_MAX_WARM_UP_CALLS = 10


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


class GraphDriver:
    """Calls the framework in one mode. Unless `graded`, an exception is an error, not a violation."""

    def __init__(self, part: GraphPart, mode: ModelMode, graded: bool) -> None:
        self.part, self.mode, self._graded = part, mode, graded

    def scenario(self, label: str) -> AbstractContextManager[None]:
        return scenario(f"{self.mode}: {label}")

    def under_test(self, operation: str) -> AbstractContextManager[None]:
        seconds = 0.0 if self.mode == ModelMode.EAGER else COMPILER_SECONDS
        return under_test(f"{operation} in {self.mode}" if self._graded else "", seconds)

    def stays_in_python(self, call: Callable[[], object]) -> bool:
        """`call` must have been made before, so that no compiler runs under the profiler."""
        with self.scenario("an earlier call is made again"), self.under_test("the repeated call"):
            return all(reaches_python(call) for _ in range(_MAX_WARM_UP_CALLS))

    def require_mode_of(self, call: Callable[[], object]) -> None:
        if self.mode == ModelMode.EAGER:
            message = "in eager mode each call must run the forward code, which must call mark_python()"
            require(self.stays_in_python(call), message)
        elif self.stays_in_python(call):
            raise NotRun(
                f"graph mode ran the Python code at each of {_MAX_WARM_UP_CALLS} equal calls, so no graph "
                "was measured; capture it whole, and turn off the fallback to eager mode"
            )


class ModelDriver(GraphDriver):
    """A model in one mode."""

    def __init__(self, part: GraphPart, mode: ModelMode, graded: bool, plan: GraphPlan, native: Any) -> None:
        super().__init__(part, mode, graded)
        self.plan, self.native = plan, native
        self.latest_call: Callable[[], Any] = lambda: None

    @classmethod
    def build(
        cls, part: GraphPart, plan: GraphPlan, mode: ModelMode = ModelMode.EAGER, graded: bool = False
    ) -> "ModelDriver":
        check_supported(part, plan)
        runner = cls(part, mode, graded, plan, part.build(plan))
        mlp.require_initial_weights(plan.net, runner.read())
        if mode == ModelMode.GRAPH:
            with runner.scenario("a model is captured"), runner.under_test("the capture"):
                runner.native = part.capture(runner.native)
            require(runner.native is not None, "capture() must return the captured model")
        return runner

    def require_mode(self) -> None:
        """Checks the mode by repeating the latest call, which may train the model."""
        self.require_mode_of(self.latest_call)

    def _call(self, operation: str, call: Callable[[], T]) -> T:
        self.latest_call = call
        with self.under_test(operation):
            return call()

    def read(self) -> Arrays:
        return mlp.checked_values(self.plan.net, self.part.read(self.native))

    def set_training(self, training: bool) -> None:
        with self.under_test(f"the switch to {'training' if training else 'evaluation'}"):
            self.part.set_training(self.native, training)

    def evaluate(self) -> None:
        """Switches to evaluation. A model without dropout or batch normalization need not support that."""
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
            return tensor, to_numpy(self.part, tensor)

        return self._call("the call under no-grad" if no_grad else "the call", call_and_read)

    def forward(self, inputs: Array) -> Array:
        return self.call(inputs)[1]

    def forward_ungraded(self, inputs: Array) -> Array:
        """For a call that is allowed to raise."""
        return to_numpy(self.part, self.part.forward(self.native, inputs.copy()))

    def expect_outputs(self, inputs: Array, values: Arrays | None = None, training: bool = True) -> None:
        """The outputs must be those of these weights, by default the model's own."""
        actual = self.forward(inputs)
        expect_close(
            actual, mlp.outputs(self.plan.net, values or self.read(), inputs, training), "the outputs"
        )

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
        """A gradient of zeros does not count, since some frameworks clear gradients that way."""
        with self.under_test("the backward pass"):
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
    """Blames the adapter for a violation in eager mode, since its model is then not the specified one."""
    try:
        yield
    except Violation as violation:
        raise AdapterError(
            f"the control fails ({violation.scenario}). {violation.subject}: expected {violation.expected}; "
            f"actual: {violation.actual}"
        ) from None


def with_batch_norm(part: GraphPart, plan: GraphPlan) -> GraphPlan:
    """Adds batch normalization to the plan, if the adapter supports it."""
    richer = replace(plan, net=replace(plan.net, batch_norm=True))
    try:
        part.build(richer)
    except Unsupported as reason:
        note(f"tried without batch normalization: {reason}")
        return plan
    return richer


def with_dropout(part: GraphPart, plan: GraphPlan) -> GraphPlan:
    """Adds dropout to the plan, if the adapter supports it."""
    if "dropout" not in part.supports:
        note("tried without dropout, which the adapter does not cover")
        return plan
    return replace(plan, dropout=DROPOUT)
