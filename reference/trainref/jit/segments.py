"""Runs a captured program: each stretch of operators compiled, and the deferred calls between them."""

from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import groupby, takewhile
from typing import Any, TypeAlias

from trainref.generators.references import Opaque
from trainref.jit.compiled import CompiledProgram
from trainref.jit.plan.workspace import Workspace, idle_workspaces
from trainref.jit.update import Update
from trainref.static.program import CALL, PY_LAYER, Program, Ref, Step
from trainref.static.replay import replay
from trainref.tensor import Tensor, autocast, no_grad

# By the number of a stretch in its program.
Workspaces: TypeAlias = defaultdict[int, list[Workspace]]
# It reads values by name, and adds its own.
_Part: TypeAlias = Callable[[dict[str, Any]], None]


def new_workspaces() -> Workspaces:
    return defaultdict(idle_workspaces)


class SegmentedProgram(Opaque):
    """It holds many objects and no generator, so a snapshot does not search it."""

    def __init__(self, program: Program, workspaces: Workspaces) -> None:
        self._program = program
        self._has_py_layer = any(step.operator == PY_LAYER for step in program.steps)
        self._parts: list[_Part] = []
        stretches = [[*steps] for _, steps in groupby(program.steps, lambda step: step.operator == CALL)]
        segment = None
        for at, steps in enumerate([] if self._has_py_layer else stretches):
            if steps[0].operator == CALL:
                self._parts += map(_deferred_call, steps if segment is None else segment.take_update(steps))
                continue
            later = {name for stretch in stretches[at + 1 :] for step in stretch for name in step.reads()}
            segment = _Segment(program, steps, later.union(program.fetch_names), workspaces[at // 2])
            self._parts.append(segment.run)

    def run(self, values: dict[str, Any]) -> list[Tensor]:
        """Return the fetched values, given a tensor for each feed and each name of the state."""
        if self._has_py_layer:
            return replay(self._program, values)
        for part in self._parts:
            part(values)
        return [values[name] for name in self._program.fetch_names]


class _Segment:
    """A stretch of operators, and the update on its loss if one follows."""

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
        self._compiled: CompiledProgram | None = None
        self._update: Update | None = None
        self._reports: list[_Part] = []
        self._update_calls: list[_Part] = []

    def take_update(self, calls: list[Step]) -> list[Step]:
        """Take over an update at the start of these calls, and the reports before it. Return the rest."""
        # A report only keeps its tensor, so it does not mind that this is not yet in the backward graph.
        count = len([*takewhile(lambda step: step.attributes["function"].__name__ == "report", calls)])
        update = Update.at_start_of(calls[count:])
        if update is None or update.loss not in self._program.fetch_names:
            return calls
        taken = [*map(_deferred_call, calls[: count + update.length])]
        self._update, self._reports, self._update_calls = update, taken[:count], taken[count:]
        return calls[len(taken) :]

    def run(self, values: dict[str, Any]) -> None:
        tensors, update = [values[name] for name in self._given], self._update
        if (compiled := self._compiled) is None:  # only a run shows which of its inputs want a gradient
            wanted, loss = [not tensor.stop_gradient for tensor in tensors], update.loss if update else None
            compiled = self._compiled = CompiledProgram(self._program, wanted, self._workspaces, loss)
        if self._may_overflow:
            with autocast.suspended():
                result = compiled.run(tensors)
        else:
            result = compiled.run(tensors)
        values.update(zip(self._program.fetch_names, result.outputs, strict=True))
        for report in self._reports:
            report(values)
        if update is not None and result.planned is not None and update.fits(result.planned):
            compiled.spend(result)
            update.run(result.planned)
            return
        compiled.record(result)
        for call in self._update_calls:
            call(values)


def _deferred_call(step: Step) -> _Part:
    function, inputs, (output,) = step.attributes["function"], step.inputs, step.outputs

    def call(values: dict[str, Any]) -> None:
        values[output] = function(*[values[each.name] if type(each) is Ref else each for each in inputs])

    return no_grad()(call) if step.no_grad else call
