"""Likely causes, from the evidence at hand. They explain a verdict and never decide one."""

import re
from collections.abc import Iterable

from trainconform.audit.points import Point
from trainconform.audit.running import Order
from trainconform.audit.runs import Kind, Run
from trainconform.audit.saves import Save, find_saves
from trainconform.audit.states import State
from trainconform.audit.subject import Audit
from trainconform.audit.values.comparing import Comparison, compare
from trainconform.audit.values.reading import Raw, read_values

_OPTIMIZER = re.compile(r"optim|(^|[^a-z])opt([^a-z]|$)|exp_avg|moment|velocity|adam", re.I)
_RANDOM = re.compile(r"rng|random|generator", re.I)
_SCHEDULE = re.compile(r"sched|(^|[^a-z])lr([^a-z]|$)|learning_rate", re.I)
_COUNTER = re.compile(r"(step|count|iter|pow)\w*$", re.I)
_DATA = "the position in the data is not restored"


def of_no_resume(audit: Audit, restart: Run) -> str:
    if read := list(audit.loaded_by(restart)):
        return f"it opened {read[-1]}, but did not take the step from it"
    hint = "" if audit.request.resume_args else " If it needs a flag for that, give it in --resume-args."
    return f"it was not seen to open a checkpoint.{hint}"


def of_inexact_resume(audit: Audit, save: Save, exact_after: list[int]) -> tuple[str, str]:
    """The first checkpoint that differs after a restart from that save, and the cause."""
    number, comparison = _first_unlike_save(audit, save)
    first = f"save {number} is the first to differ: {comparison}" if comparison.differences else ""
    unlike = {f"{each.file}, {each.name}": each for each in comparison.differences}
    counters = [name for name, each in unlike.items() if each.is_scalar]
    if name := _first(_SCHEDULE, counters):
        return first, f"the learning-rate schedule is not restored ({unlike[name]})"
    if exact_after:
        exact = " and ".join(map(str, exact_after))
        return (
            first,
            f"{_DATA}: a restart after save {exact} is exact, as one at the end of an epoch would be",
        )
    if name := _first(_OPTIMIZER, filter(_COUNTER.search, counters)):
        return first, f"the optimizer's state is not restored ({unlike[name]})"
    if name := _first(_RANDOM, unlike):
        return (
            first,
            f"a random generator is not restored, or the restart draws more from it ({name} differs)",
        )
    return first, _what_is_not_saved(_files_of(save, audit.recorded))


def _first_unlike_save(audit: Audit, start: Save) -> tuple[int, Comparison]:
    if not audit.saves_vary:
        state = Point(start.last).state_in(audit.recorded)
        restart = audit.trials.run(Order(state, audit.trials.seconds, resume=True, record=True))
        later = find_saves(restart, audit.layout)[-len(audit.saves) :]
        for due, made in zip(audit.saves[len(audit.saves) - len(later) :], later, strict=True):
            expected, actual = _files_of(due, audit.recorded), _files_of(made, restart)
            # Names with a time stamp in them are paired by their order.
            if len(expected) == len(actual) and expected.keys() != actual.keys():
                actual = dict(zip(expected, actual.values(), strict=True))
            comparison = compare(expected, actual, audit.request.rtol)
            if comparison.differences:
                return due.number, comparison
    return 0, Comparison()


def _files_of(save: Save, run: Run) -> State:
    entries = {each.name: run.state_after(each.finished).get(each.name) for each in save.files}
    return {name: entry for name, entry in entries.items() if entry and entry.kind == "file"}


def _what_is_not_saved(files: State) -> str:
    values = {
        f"{file}, {name}": value
        for file, entry in files.items()
        for name, value in read_values(entry.read()).items()
    }
    if any(isinstance(value, Raw) for value in values.values()):
        return ""
    kinds = {"an optimizer's state": _OPTIMIZER, "a random generator's state": _RANDOM}
    if absent := [kind for kind, pattern in kinds.items() if not _first(pattern, values)]:
        return f"nothing in the checkpoint is named like {' or '.join(absent)}"
    return (
        f"the optimizer's counters and the saved generators agree, so {_DATA}, or another generator is in use"
    )


def _first(pattern: re.Pattern[str], names: Iterable[str]) -> str:
    return next(filter(pattern.search, names), "")


def of_unsafe_point(audit: Audit, save: Save, point: Point) -> str:
    run = audit.recorded
    needed = audit.essential(save)
    state = point.state_in(run)
    unfinished = [each for each in needed if (each.finished, True) > point.order]
    for operation in run.operations[save.first : point.index + 1]:
        is_needed = audit.layout.names.family(operation.name) in {each.family for each in unfinished}
        if operation.kind == Kind.REMOVE and is_needed:
            return f"{operation.name} is deleted before the new checkpoint is whole"
    for each in unfinished:
        if (
            each.version.born <= point.index
            and each.version.name_at(point.index) == each.name
            and each.name in state
        ):
            return f"{each.name} is written under its final name, so a restart finds it unfinished"
    if unfinished and (done := [each for each in needed if each not in unfinished]):
        return f"one state is spread over files: {done[0].name} is new, and {unfinished[0].name} is not yet"
    drafts = [name for name in state if name not in run.state_after(save.first - 1)]
    return f"the restart stumbles on the unfinished {drafts[0]}" if drafts and unfinished else ""
