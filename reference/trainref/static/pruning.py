"""Cutting a program down to what some of its values need."""

from collections.abc import Collection, Sequence

from trainref.ops import layout, network
from trainref.static.program import KEY, PY_LAYER, REQUIRE, SIZE, Program, Step

_VIEWS = {
    each.name
    for each in (
        layout.RESHAPE,
        layout.TRANSPOSE,
        layout.INDEX,
        layout.DETACH,
        layout.ASSIGN,
        network.LOST_GRADIENT,
    )
}


def memory_owners(steps: Sequence[Step]) -> dict[str, str]:
    """For each value that may be a view, the value whose memory it would share."""
    owners: dict[str, str] = {}
    for step in steps:
        is_copy = step.operator == layout.INDEX.name and len(step.inputs) > 1
        if step.operator in _VIEWS and not is_copy:
            owners[step.outputs[0]] = owners.get(step.inputs[0].name, step.inputs[0].name)
    return owners


def pruned(program: Program, wanted: Sequence[str], *, as_eager: bool) -> Program:
    """The program that computes `wanted`, with only the feeds and the state that it reads.

    A change to the state or to a feed, such as a running mean's, stays if it needs no further feed. With
    `as_eager` all such changes stay, and all random draws and PyLayers, so that the program leaves what its
    Python would.
    """
    steps, owners = program.steps, memory_owners(program.steps)
    outside = {*program.feed_names, *program.state}
    effects = [
        step for step in steps if step.operator == layout.ASSIGN.name and owners[step.outputs[0]] in outside
    ]
    if as_eager:
        effects += [step for step in steps if step.operator in (KEY, PY_LAYER)]
    else:
        spare_feeds = set(program.feed_names) - _needs(steps, owners, wanted)
        effects = [step for step in effects if spare_feeds.isdisjoint(_needs(steps, owners, step.outputs))]
    # The user's own code may have taken any turn by a size.
    turns = [
        step for step in steps if step.operator == REQUIRE and step.outputs[0] not in program.validations
    ]
    if not as_eager:
        turns = [step for step in turns if spare_feeds.isdisjoint(_needs(steps, owners, step.outputs))]
    needed = _needs(steps, owners, [*wanted, *(step.outputs[0] for step in effects + turns)])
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
        is_write = step.operator == layout.ASSIGN.name and owners[step.outputs[0]] in memories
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
