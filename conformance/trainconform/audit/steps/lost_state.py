"""Finds the objects whose state already differs before the restart's first step could have changed it."""

from collections.abc import Iterator
from itertools import chain, pairwise
from typing import Any

from trainconform.audit.agent.steps.digests import is_digest
from trainconform.audit.steps.alignment import Alignment, Difference
from trainconform.audit.steps.findings import Finding, Saved
from trainconform.audit.steps.saved_values import SavedValues
from trainconform.audit.steps.trace import Holder, Step

_MAX_SHOWN = 3
_TENSORS = {"parameter": "weights", "untrained": "weights", "buffer": "buffers", "unsaved": "buffers"}


def lost_state(alignment: Alignment, saved: SavedValues) -> Iterator[Finding]:
    first = alignment.pairs[0]
    holders = {
        name: each
        for name, each in first.expected.holders.items()
        if name in first.expected.state and _is_same_object(name, each, first.actual.holders.get(name))
    }
    lost = {name: _at_restart(alignment, name, holder) for name, holder in holders.items()}
    schedules = [name for name, found in lost.items() if found and holders[name].kind == "scheduler"]
    has_lost_schedule = any(_is_schedule_lost(alignment, name, lost[name]) for name in schedules)
    for name, found in lost.items():
        holder = holders[name]
        if mode := next((each for each in found if each.role == "mode"), None):
            modes = ("evaluation", "training")
            text = (
                f"is in {modes[mode.actual]} mode; the uninterrupted run's was in {modes[mode.expected]} mode"
            )
            is_used = holder.kind == "model" or name in first.actual.called
            yield Finding("mode", text, name, holder, is_cause=is_used and first.gradients_differ)
        # A rate follows from its schedule.
        found = [x for x in found if x.role != "mode" and not (x.role == "rate" and has_lost_schedule)]
        found = [each for each in found if each.role != "unsaved"] or found
        if found:
            is_cause, is_lasting = _weigh(alignment, name, holder, found)
            text, where = _describe(found), _where_saved(alignment, name, found, saved)
            yield Finding(
                holder.kind, text, name, holder, where, [x.name for x in found], is_lasting, is_cause
            )
    if passes := first.passes:
        expected, again, actual = (first.expected.stepper in each.pending for each in passes)
        if expected and again and not actual and first.gradients_differ:
            yield Finding(
                "gradients", "the parameters have no gradients; the uninterrupted run had some pending"
            )


def _is_same_object(name: str, ours: Holder, theirs: Holder | None) -> bool:
    """An object that no variable holds is known only by its order, which may differ in a restart."""
    if theirs is None or (name.startswith("<") and ours.place != theirs.place):
        return False
    return ours.kind == theirs.kind


def reset_numbers(alignment: Alignment) -> Iterator[Finding]:
    """Variables that are back at their first values. That is right for many, such as a running loss."""
    first, initial = alignment.pairs[0], alignment.expected[0].numbers
    for name, actual in first.actual.numbers.items():
        expected = first.expected.numbers.get(name, actual)
        if initial.get(name) == actual != expected == first.again.numbers.get(name):
            values = _number(actual, expected), _number(expected, actual)
            text = "is {}, as at the start; the uninterrupted run had {}".format(*values)
            yield Finding("number", f"`{name}` {text}", is_cause=False, values=[name])


def _at_restart(alignment: Alignment, name: str, holder: Holder) -> list[Difference]:
    first = alignment.pairs[0]
    at_step = alignment.at_step(name, first)
    before = {(x.role, x.name): x for x in _before_forward(alignment, name)}
    if holder.kind == "scaler" and first.passes:
        return list(before.values())  # it may have skipped steps, and changed, before the first that counts
    seen = first.passes[0].state.get(name, {}) if first.passes else {}
    found = []
    for each in at_step:
        is_buffer = each.role in ("buffer", "unsaved")
        if (each.role, each.name) in before:
            found.append(before[each.role, each.name] if is_buffer else each)
        elif not is_buffer and (f"{each.role}:{each.name}" not in seen or each.role == "rate"):
            found.append(each)
    if holder.kind in ("model", "optimizer") or name in first.actual.called:
        return found
    # What training does not change cannot have been lost, such as a checkpoint that is still in memory.
    return [each for each in found if _varies(alignment.expected, name, f"{each.role}:{each.name}")]


def _before_forward(alignment: Alignment, name: str) -> list[Difference]:
    if not (passes := alignment.pairs[0].passes):
        return []
    found = alignment.differences(name, *(each.state for each in passes))
    # A call that came before the one that trains may have changed a buffer.
    earliest = {(x.role, x.name) for x in alignment.differences(name, *(each.earliest for each in passes))}
    return [x for x in found if x.role not in ("buffer", "unsaved") or (x.role, x.name) in earliest]


def _varies(steps: list[Step], name: str, key: str) -> bool:
    return len({repr(each.state[name][key]) for each in steps if key in each.state.get(name, {})}) > 1


def _weigh(alignment: Alignment, name: str, holder: Holder, found: list[Difference]) -> tuple[bool, bool]:
    """Whether training depends on what was lost, and whether the loss is lasting."""
    last = alignment.pairs[-1]
    remaining = [each for each in alignment.at_step(name, last) if each.role not in ("mode", "unsaved")]
    is_in_use = _is_in_use(alignment, name)
    if holder.kind == "scheduler":
        is_lost = _is_schedule_lost(alignment, name, found)
        return is_lost, is_lost and is_in_use and bool(remaining)
    if not is_in_use:
        return False, False
    if holder.kind == "scaler":
        return True, any(each.name == "scale" for each in remaining)
    if holder.kind == "object":
        initial = alignment.expected[0].state.get(name, {})
        return any(initial.get(f"field:{each.name}") == each.actual for each in found), False
    if all(each.role == "unsaved" for each in found):
        return False, False
    is_lasting = any(each.role != "field" for each in remaining) and len(alignment.pairs) > 1
    if holder.kind in ("model", "optimizer") or _is_average(alignment, name, holder, found):
        return True, is_lasting
    # It is used before anything puts it right, as a target network or a teacher is.
    return name in alignment.pairs[0].actual.called and alignment.pairs[0].gradients_differ, False


def _is_in_use(alignment: Alignment, name: str) -> bool:
    """An earlier phase of training may have left it behind."""
    steps = [each for each in alignment.expected[alignment.start :] if name in each.state]
    changes = len({repr(each.state[name]) for each in steps}) > 1
    return changes or any(name == each.stepper or name in each.called for each in steps)


def _is_average(alignment: Alignment, name: str, holder: Holder, found: list[Difference]) -> bool:
    """An average goes on changing, forgets nothing, and takes values that the weights have not had."""
    keys = [f"{each.role}:{each.name}" for each in found if each.role != "field"]
    keys = [each for each in keys if each.startswith("untrained:")] or keys
    if holder.kind == "copy" and not holder.is_near_weights:
        return False
    if not all(alignment.at_step(name, each) for each in alignment.pairs):
        return False
    steps = chain(pairwise(alignment.expected), pairwise(alignment.actual))
    return any(_varies(alignment.actual, name, key) for key in keys) and any(
        _takes_new_value(name, keys, *each) for each in steps if all(name in x.state for x in each)
    )


def _takes_new_value(name: str, keys: list[str], before: Step, after: Step) -> bool:
    values = [each for step in (before, after) for holder in step.state.values() for each in holder.items()]
    weights = {value for key, value in values if key.startswith("parameter:")}
    changed = {after.state[name].get(key) for key in keys} - set(before.state[name].values())
    return bool(changed - weights)


def _is_schedule_lost(alignment: Alignment, name: str, found: list[Difference]) -> bool:
    """A script may rebuild its schedule from the step or the rate, and so leave its counter behind."""
    steps = [each for each in alignment.expected if each.state]
    if "field:num_bad_epochs" in alignment.pairs[0].expected.state[name]:
        return any(each.name != "last_epoch" for each in found)
    optimizers = [each for each, holder in steps[0].holders.items() if holder.kind == "optimizer"]
    if any(
        x.role == "rate" for pair in alignment.pairs for y in optimizers for x in alignment.at_step(y, pair)
    ):
        return True
    rates = [(each, key) for each in optimizers for key in steps[0].state[each] if key.startswith("rate:")]
    return _is_in_use(alignment, name) and not any(_varies(steps, each, key) for each, key in rates)


def _describe(found: list[Difference]) -> str:
    if slots := [each for each in found if each.role == "slot"]:
        kinds = _listed(list(dict.fromkeys(each.name.partition(".")[2] for each in slots)))
        if all(each.actual is None for each in slots):
            return f"has no state; the uninterrupted run had {kinds}"
        return f"has other values of {kinds} than the uninterrupted run"
    if tensors := [each for each in found if each.role in _TENSORS]:
        what = " and ".join(dict.fromkeys(_TENSORS[each.role] for each in tensors))
        if len(tensors) > 1 or is_digest(tensors[0].expected):
            names = _listed([each.name for each in tensors if each.name])
            return f"has other {what} than the uninterrupted run" + (f" ({names})" if names else "")
    if numbers := [x for x in found if not is_digest(x.expected) and not is_digest(x.actual)][:_MAX_SHOWN]:
        actual = _listed([f"{each.name} {_number(each.actual, each.expected)}" for each in numbers])
        expected = _listed([_number(each.expected, each.actual) for each in numbers])
        return f"has {actual}; the uninterrupted run had {expected}"
    return f"has other values of {_listed([each.name for each in found])} than the uninterrupted run"


def _number(value: Any, other: Any) -> str:
    is_clear = isinstance(value, float) and (not isinstance(other, float) or f"{value:g}" != f"{other:g}")
    return f"{value:.{10 if value % 1 == 0 else 6}g}" if is_clear else str(value)


def _listed(words: list[str]) -> str:
    if len(words) > _MAX_SHOWN:
        words = [*words[: _MAX_SHOWN - 1], f"{len(words) - _MAX_SHOWN + 1} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _where_saved(alignment: Alignment, name: str, found: list[Difference], saved: SavedValues) -> Saved:
    if not (tensors := [each for each in found if is_digest(each.expected)]):
        return saved.of_numbers(found)
    steps = alignment.expected[max(alignment.start - 1, 0) : alignment.start + 1]
    keys = [f"{each.role}:{each.name}" for each in tensors]
    earlier = [steps[0].state.get(name, {}).get(key) for key in keys]
    states = [steps[-1].state, *(each.earliest for each in steps[-1].passes)]
    others = {x for state in states for holder in state if holder != name for x in state[holder].values()}
    return saved.of_tensors(tensors, earlier, others)
