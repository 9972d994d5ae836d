"""Cutting a program down to what some of its values need."""

from collections.abc import Collection, Sequence

from trainref.ops.layout import ASSIGN, DETACH, INDEX, RESHAPE, TRANSPOSE
from trainref.ops.network import LOST_GRADIENT
from trainref.static.program import CALL, KEY, PY_LAYER, REQUIRE, SIZE, Program, Step

_VIEWS = {each.name for each in (RESHAPE, TRANSPOSE, INDEX, DETACH, ASSIGN, LOST_GRADIENT)}


def memory_owners(steps: Sequence[Step]) -> dict[str, str]:
    """For each value that may be a view, the value whose memory it would share."""
    owners: dict[str, str] = {}
    for step in steps:
        is_copy = step.operator == INDEX.name and len(step.inputs) > 1
        if step.operator in _VIEWS and not is_copy:
            owners[step.outputs[0]] = owners.get(step.inputs[0].name, step.inputs[0].name)
    return owners


def pruned(program: Program, wanted: Sequence[str], *, as_eager: bool) -> Program:
    """The program that computes `wanted`, with only the feeds and the state that it reads.

    A change to the state or to a feed, such as a running mean's, stays if it needs no further feed. With
    `as_eager` all such changes stay, and all random draws, PyLayers and calls, so that the program leaves
    what its Python would.
    """
    steps, owners = program.steps, memory_owners(program.steps)
    outside = {*program.feed_names, *program.state}
    writes = [step for step in steps if step.operator == ASSIGN.name]
    effects = [step for step in writes if owners[step.outputs[0]] in outside]
    if as_eager:
        effects += [step for step in steps if step.operator in (KEY, PY_LAYER, CALL)]
    else:
        unused_feeds = set(program.feed_names) - _needs(steps, owners, wanted)
        effects = [step for step in effects if unused_feeds.isdisjoint(_needs(steps, owners, step.outputs))]
    # The user's code may have branched on any size.
    checks = [step for step in steps if step.operator == REQUIRE]
    branches = [step for step in checks if step.outputs[0] not in program.validations]
    if not as_eager:
        branches = [step for step in branches if unused_feeds.isdisjoint(_needs(steps, owners, step.outputs))]
    needed = _needs(steps, owners, [*wanted, *(step.outputs[0] for step in effects + branches)])
    needed |= _needs(steps, owners, _checks_on(needed, program))

    kept = Program()
    kept.steps = [step for step in steps if not needed.isdisjoint(step.outputs)]
    kept.feed_names = [name for name in program.feed_names if name in needed]
    kept.fetch_names, kept.validations = list(wanted), program.validations
    kept.state = {name: tensor for name, tensor in program.state.items() if name in needed}
    names = needed.union(*(step.outputs for step in kept.steps))
    kept.variables.update({name: variable for name, variable in program.variables.items() if name in names})
    return kept


def _needs(steps: Sequence[Step], owners: dict[str, str], wanted: Collection[str]) -> set[str]:
    """`wanted` and all that it depends on, through writes to a memory that it reads later too."""
    needed = set(wanted)
    memories = {owners.get(name, name) for name in needed}
    for step in reversed(steps):
        is_write = step.operator == ASSIGN.name and owners[step.outputs[0]] in memories
        if is_write or not needed.isdisjoint(step.outputs):
            reads = list(step.reads())
            needed.update(reads, step.outputs)
            memories.update(owners.get(name, name) for name in reads)
    return needed


def _checks_on(needed: set[str], program: Program) -> list[str]:
    """The checks whose sizes are all those of needed tensors."""
    measurable: set[str] = set()
    checks: list[str] = []
    for step in program.steps:
        if step.operator == SIZE:
            measurable.update(step.outputs if step.inputs[0].name in needed else ())
        elif step.outputs[0] not in program.variables and measurable.issuperset(step.reads()):
            measurable.update(step.outputs)
            checks += step.outputs if step.operator == REQUIRE else ()
    return checks
