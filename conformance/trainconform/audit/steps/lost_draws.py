"""Finds the generators, and the position in the data, that explain why a restart's steps differ.

Most jobs have generators that differ after a restart and do no harm. So one is named only if it differed
before the first step, and the batch or the gradients then differ where it is drawn from.
"""

from collections.abc import Collection, Iterator
from itertools import takewhile

from trainconform.audit.steps.alignment import Alignment, Pair
from trainconform.audit.steps.findings import Finding
from trainconform.audit.steps.saved_values import SavedValues
from trainconform.audit.steps.trace import Step, count

_USES = {
    "forward": "the training step draws from it",
    "data": "the data loader draws from it",
    "script": "the script draws from it before each batch",
    "seed": "it seeds the data loader's workers",
}


def lost_draws(alignment: Alignment, saved: SavedValues, other_ranks: Collection[str]) -> Iterator[Finding]:
    """`other_ranks` has the marks of their generators."""
    first = alignment.pairs[0]
    lost = [name for name in first.expected.trail if _differs(name, first)]
    for_data = _for_data(alignment, lost)
    uses = {name: "forward" for name in lost if _feeds_gradients(alignment, name)}
    if len(for_data) == 1:
        uses = for_data | uses
    elif unsure := [name for name in for_data if name not in uses]:
        names = ", ".join(Finding("generator", "", x, first.expected.holders[x]).subject for x in for_data)
        text = f"the batches differ, and so do these generators, of which some may not matter: {names}"
        yield Finding("generators", text)
        lost = [name for name in lost if name not in unsure]
    around = steps_around(alignment)
    for name in lost:
        holder, own = first.expected.holders[name], marks(around, [name])
        if name not in uses:
            if any(name in pair.actual.drawn for pair in alignment.pairs):
                text = "has another state than in the uninterrupted run"
                yield Finding("generator", text, name, holder, is_cause=False)
        elif _was_restored(alignment, name):
            text = f"is restored, but then {_extra_draws(first, name)}; and {_USES[uses[name]]}"
            yield Finding("extra draws", text, name, holder)
        else:
            others = marks(alignment.expected, set(first.expected.trail) - {name}) | set(other_ranks)
            where = saved.of_generator(own, first.expected.sizes.get(name), others)
            text = f"has another state than in the uninterrupted run, and {_USES[uses[name]]}"
            yield Finding("generator", text, name, holder, where)
    if not for_data or _is_periodic([each.passes[0].rows for each in _opening(alignment)]):
        yield from _lost_position(alignment, is_explained=bool(for_data))


def steps_around(alignment: Alignment) -> list[Step]:
    return alignment.expected[max(alignment.start - 1, 0) : alignment.start + 1]


def marks(steps: list[Step], names: Collection[str] | None = None) -> set[str]:
    trails = (trail for step in steps for name, trail in step.trail.items() if names is None or name in names)
    return {state.partition("/")[0] for trail in trails for state in trail}


def _differs(name: str, pair: Pair) -> bool:
    """Both before the forward pass and after the step: a job may seed a generator in between."""
    ends = [each.trail.get(name, [None])[-1] for each in (pair.expected, pair.again, pair.actual)]
    moments = [ends, [each.random.get(name) for each in pair.passes]] if pair.passes else [ends]
    return all(expected and actual and expected == again != actual for expected, again, actual in moments)


def _phases(name: str, pair: Pair) -> set[str]:
    return {*pair.expected.drawn.get(name, ()), *pair.actual.drawn.get(name, ())}


def _feeds_gradients(alignment: Alignment, name: str) -> bool:
    for pair in alignment.pairs:
        sees_input = pair.passes and pair.passes[0].batch
        if _phases(name, pair) & ({"forward"} if sees_input else {"forward", "script", "data"}):
            return _differs(name, pair) and pair.gradients_differ
    return False


def _for_data(alignment: Alignment, lost: list[str]) -> dict[str, str]:
    """The generators behind the first batch that differs, with the phase in which they are drawn from."""
    at = next((at for at, pair in enumerate(alignment.pairs) if pair.batches_differ), None)
    if at is None:
        return {}
    pairs = alignment.pairs[: at + 1]
    suspects = [name for name in lost if _differs(name, pairs[-1]) and not _is_harmless(alignment, name)]
    # The seed of a loader's workers decides how its rows are augmented, and not which rows those are.
    is_seeded = pairs[-1].actual.passes[0].has_workers and (
        pairs[-1].has_same_rows or not (pairs[-1].actual.passes[0].rows or _steps_like(alignment, pairs[-1]))
    )
    for phase in ("seed", "script") if is_seeded else ("data", "script"):
        if found := [name for name in suspects if any(phase in _phases(name, pair) for pair in pairs)]:
            return dict.fromkeys(found, phase)
    return {}


def _is_harmless(alignment: Alignment, name: str) -> bool:
    """Whether the batches have been the same, more often than by chance, while its draws differed."""

    def draws(step: Step) -> bool:
        return bool({"data", "script"} & set(step.drawn.get(name, ())))

    steps = _opening(alignment)
    is_redrawn = len({each.passes[0].random.get(name) for each in steps if draws(each)}) > 1
    if is_redrawn and _is_periodic([each.passes[0].batch for each in steps]):
        return True
    before = takewhile(lambda pair: not pair.batches_differ, alignment.pairs)
    return sum(draws(pair.actual) and _differs(name, pair) for pair in before) > 1


def _opening(alignment: Alignment) -> list[Step]:
    """The uninterrupted run's steps until the first that is not detailed."""
    return list(takewhile(lambda each: each.passes, alignment.expected))


def _is_periodic(items: list[str | None]) -> bool:
    return all(items) and any(items[gap:] == items[:-gap] for gap in range(1, len(items) - 2))


def _was_restored(alignment: Alignment, name: str) -> bool:
    """Whether the restart had, before its first forward pass, a state from around the save."""
    first = alignment.pairs[0]
    expected, actual = first.expected.trail[name], first.actual.trail[name]
    if first.passes and (before := first.passes[2].random.get(name)) in actual:
        actual = actual[: actual.index(before) + 1]
    # One that starts afresh goes through the first step's states, and may have been idle since.
    initial = alignment.expected[0].trail.get(name, [])
    return bool(set(actual) & set(expected) - set(initial))


def _extra_draws(first: Pair, name: str) -> str:
    expected, actual = (set(each.drawn.get(name, ())) for each in (first.expected, first.actual))
    if "data" in actual - expected:
        return "the restart draws a new order of the data from it"
    if "seed" in actual - expected:
        return "starting the data loader again draws a seed from it"
    return "the two runs draw a different amount from it before the next step"


def _steps_like(alignment: Alignment, pair: Pair) -> list[int]:
    """The uninterrupted run's steps that had the restart's rows, or else its batch."""
    rows, batch = pair.actual.passes[0].rows, pair.actual.passes[0].batch
    steps = enumerate(alignment.expected)
    return [
        at for at, step in steps if any(x.rows == rows if rows else x.batch == batch for x in step.passes)
    ]


def _lost_position(alignment: Alignment, is_explained: bool) -> Iterator[Finding]:
    expected, first = alignment.expected, alignment.pairs[0]
    at = next((at for at, pair in enumerate(alignment.pairs) if pair.batches_differ), None)
    if at is None or (alignment.pairs[at].has_same_rows and is_explained):
        return
    pair = alignment.pairs[at]
    index = next(index for index, step in enumerate(expected) if step is pair.expected)
    number, known = count(expected[: index + 1]), _steps_like(alignment, pair)
    extra = count(expected[: alignment.start]) + count(alignment.actual) - count(expected)
    shifted = [each for each in known if count(expected[: each + 1]) == number - extra]
    if extra and shifted and pair is first:
        what = "is made a second time" if extra > 0 else "comes next"
        yield Finding(
            "replay", f"step {number - extra} {what}; the uninterrupted run went on with step {number}"
        )
    elif not pair.has_same_rows and (earlier := [each for each in known if each != index]):
        other = count(expected[: min(earlier) + 1])
        yield Finding(
            "position", f"step {number} gets the batch that the uninterrupted run had at step {other}"
        )
    else:
        # The model's input may be computed from the weights, or from other state that was lost.
        is_cause = pair.expected.weights == pair.actual.weights
        yield Finding(
            "batch", f"step {number} gets another batch than in the uninterrupted run", is_cause=is_cause
        )
