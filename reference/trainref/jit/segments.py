"""Runs a captured program: each stretch of operators compiled, and the deferred calls between them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeAlias

from trainref.jit.compiled import CompiledProgram
from trainref.jit.plan.workspace import Workspace, idle_workspaces
from trainref.jit.update import Update
from trainref.static.program import CALL, PY_LAYER, Program, Ref, Step
from trainref.static.replay import replay
from trainref.tensor import Tensor, autocast, no_grad

# By the number of a stretch in its program.
Workspaces: TypeAlias = defaultdict[int, list[Workspace]]
# Among a run's values, this is the `Result` with the loss. It is the name of no variable.
_RESULT = ""


def new_workspaces() -> Workspaces:
    return defaultdict(idle_workspaces)


class SegmentedProgram:
    def __init__(self, program: Program, workspaces: Workspaces) -> None:
        self._program = program
        self._has_py_layer = any(step.operator == PY_LAYER for step in program.steps)
        self.segments: list[_Operators] = []
        self._parts: list[Callable[[dict[str, Any]], None]] = []
        stretches = [[*steps] for _, steps in groupby(program.steps, lambda step: step.operator == CALL)]
        for at, steps in enumerate([] if self._has_py_layer else stretches):
            if steps[0].operator == CALL:
                self._add_calls(steps)
                continue
            later = {name for stretch in stretches[at + 1 :] for step in stretch for name in step.reads()}
            segment = _Operators(
                program, steps, later.union(program.fetch_names), workspaces[len(self.segments)]
            )
            self.segments.append(segment)
            self._parts.append(segment.run)

    def _add_calls(self, steps: list[Step]) -> None:
        while steps:
            update = Update.at_start_of(steps)
            sources = [each for each in self.segments if update and update.loss in each.outputs]
            if update is None or not sources:
                self._parts.append(_deferred_call(steps.pop(0)))
                continue
            sources[0].loss = update.loss
            self._parts.append(partial(_update, update, [*map(_deferred_call, steps[: update.length])]))
            del steps[: update.length]

    def run(self, values: dict[str, Any]) -> list[Tensor]:
        """Return the fetched values, given a tensor for each feed and each name of the state."""
        if self._has_py_layer:
            return replay(self._program, values)
        for part in self._parts:
            part(values)
        return [values[name] for name in self._program.fetch_names]


class _Operators:
    def __init__(
        self, whole: Program, steps: list[Step], wanted: Collection[str], workspaces: list[Workspace]
    ) -> None:
        self._program = program = Program()
        made = dict.fromkeys(name for step in steps for name in step.outputs)
        read = dict.fromkeys(name for step in steps for name in step.reads() if name not in made)
        program.steps, program.fetch_names = steps, [name for name in made if name in wanted]
        program.feed_names = [name for name in read if name not in whole.state]
        program.state = {name: whole.state[name] for name in read if name in whole.state}
        program.variables.update(
            {name: whole.variables[name] for name in made | read if name in whole.variables}
        )
        self._given, self._workspaces = [*program.feed_names, *program.state], workspaces
        self._may_overflow = program.has_half_precision()
        self.outputs = program.fetch_names
        self.loss: str | None = None
        self.compiled: CompiledProgram | None = None

    def run(self, values: dict[str, Any]) -> None:
        tensors = [values[name] for name in self._given]
        if self.compiled is None:  # only a run shows which results of earlier parts want a gradient
            wanted = [not tensor.stop_gradient for tensor in tensors]
            self.compiled = CompiledProgram(self._program, wanted, self._workspaces, self.loss)
        if self._may_overflow:
            with autocast.suspended():
                result = self.compiled.run(tensors)
        else:
            result = self.compiled.run(tensors)
        values.update(zip(self.outputs, result.outputs, strict=True))
        if self.loss is not None:
            values[_RESULT] = result


def _update(update: Update, calls: list[Callable[[dict[str, Any]], None]], values: dict[str, Any]) -> None:
    if not update.run(values.pop(_RESULT), values[update.loss]):
        for call in calls:
            call(values)


def _deferred_call(step: Step) -> Callable[[dict[str, Any]], None]:
    function, (output,) = step.attributes["function"], step.outputs
    inputs: Sequence[Any] = step.inputs

    def call(values: dict[str, Any]) -> None:
        values[output] = function(*[values[each.name] if type(each) is Ref else each for each in inputs])

    return no_grad()(call) if step.no_grad else call
