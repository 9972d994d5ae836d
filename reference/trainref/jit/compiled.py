"""Runs a program with fixed shapes as one node of the backward graph: from a plan, or call by call."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from trainref.device import CPU, Array, current_device
from trainref.jit.array_program import ArrayProgram
from trainref.jit.plan.plan import Plan, is_plannable
from trainref.jit.plan.run import Run
from trainref.jit.plan.workspace import Workspace
from trainref.ops.elementwise import TO_DEVICE
from trainref.static.program import Program
from trainref.tensor import Tensor
from trainref.tensor.dispatch import is_view
from trainref.tensor.graph import record_joint, record_spent

# Later than any node, so that a backward pass raises.
_OVERWRITTEN = [2**63]
# A plan costs many calls, so shapes that come once get none. Earlier calls show which outputs get gradients.
_PLAN_AT_CALL = 3

logger = logging.getLogger(__name__)


class Result(NamedTuple):
    """A forward pass, whose `outputs` are not yet in the backward graph."""

    outputs: list[Tensor]
    planned: Run | None
    tensors: list[Tensor]
    values: list[Any]
    made: dict[int, Tensor]  # the outputs by number


class CompiledProgram:
    """It runs on a tensor for each of the program's feeds, and then for each name of its state.

    It fetches only values that it computes, each once.
    `loss` names the output that an optimizer steps on, if there is one.
    """

    def __init__(
        self, program: Program, wanted: Sequence[bool], workspaces: list[Workspace], loss: str | None
    ) -> None:
        self._program = ArrayProgram(program, [*program.feed_names, *program.state], wanted)
        number = None if loss is None else self._program.outputs[program.fetch_names.index(loss)]
        is_steppable = number in self._program.differentiable and not self._program.is_overwritten
        self._loss = number if is_steppable else None
        self._feeds, self._workspaces = len(program.feed_names), workspaces
        self.plan: Plan | None = None
        self._seeded = self._program.differentiable
        self._calls, self._next_attempt = 0, _PLAN_AT_CALL
        self._may_have_plan = (
            current_device() is CPU
            and all(step.operator != TO_DEVICE.name for step in program.steps)
            and all(0 not in variable.shape for variable in program.variables.values())
            and all(number >= self._feeds for number in self._program.written)
        )

    def run(self, tensors: list[Tensor]) -> Result:
        """Call `record` or `spend` next."""
        program = self._program
        values = [tensor.array for tensor in tensors] + program.blank
        if (planned := self._run_plan(tensors, values)) is None:
            program.run(values)
        for number in program.written:
            tensors[number].mark_written()

        own_cells: dict[int, list[int]] = {}
        made: dict[int, Tensor] = {}
        for number, owner in program.owner_of.items():
            output = made[number] = Tensor(values[number])
            if owner >= program.given:
                output.last_write = own_cells.setdefault(owner, output.last_write)
            elif is_view(output.array, values[owner]):
                output.last_write = tensors[owner].last_write
        return Result([*made.values()], planned, tensors, values, made)

    def record(self, result: Result) -> None:
        """Make the run a node of the backward graph."""
        program, (_, planned, tensors, values, made) = self._program, result
        if not program.differentiable:
            return
        cells = {program.owner_of[number]: output.last_write for number, output in made.items()}
        cells.update(enumerate([tensor.last_write for tensor in tensors]))
        last_writes = [cells[number] for number in program.watched]
        # Two given tensors may be on one memory, which their names do not show.
        is_overwritten = program.is_overwritten or any(
            cells[written] is cell
            for written in program.written
            for read, cell in zip(program.watched, last_writes, strict=True)
            if read != written
        )
        backward = functools.partial(program.gradients, values) if planned is None else planned.gradients
        rule = functools.partial(self._gradients, tensors, backward)
        outputs = [made[number] for number in program.differentiable]
        record_joint("to_static", rule, outputs, [_OVERWRITTEN] if is_overwritten else last_writes)

    def spend(self, result: Result) -> None:
        """Leave the outputs as a backward pass would."""
        for number in self._program.differentiable:
            record_spent(result.made[number])

    def _run_plan(self, tensors: list[Tensor], values: list[Any]) -> Run | None:
        if self.plan is None and self._may_have_plan:
            self._calls += 1
            if self._calls >= self._next_attempt:
                self._next_attempt *= 8
                self.plan = self._planned(values[: self._program.given])
        # A plan copies the feeds, and so would not see that one shares its memory.
        if self.plan is None or len({id(tensor.last_write) for tensor in tensors}) < len(tensors):
            return None
        try:
            run = Run(self.plan, self._workspaces)
        except IndexError:
            return None
        return run if run.forward(tensors, values) else None

    def _planned(self, arrays: list[Array]) -> Plan | None:
        try:
            return (
                Plan(self._program, arrays, self._feeds, self._seeded, self._loss)
                if is_plannable(arrays)
                else None
            )
        except Exception:  # such as a bad label, for which the call itself is about to raise
            logger.debug("No plan was made from this call", exc_info=True)
            return None

    def _gradients(
        self,
        tensors: list[Tensor],
        backward: Callable[[dict[int, Array]], Iterator[tuple[int, Array]]],
        of_outputs: Sequence[Array | None],
    ) -> Iterator[tuple[Tensor, Array]]:
        pairs = zip(self._program.differentiable, of_outputs, strict=True)
        given = {number: each for number, each in pairs if each is not None}
        self._seeded = [*given]
        for number, gradient in backward(given):
            yield tensors[number], gradient
