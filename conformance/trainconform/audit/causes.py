"""Likely causes, from the evidence at hand. They explain a verdict and never decide one."""

import re
from collections.abc import Iterable

from trainconform.audit.runs import CommandRun
from trainconform.audit.saves import Save, find_saves
from trainconform.audit.subject import Audit
from trainconform.audit.values import Comparison
from trainconform.audit.values.reading import Raw, read_values
from trainconform.faults.history import Kind
from trainconform.faults.kills import KillPoint
from trainconform.faults.state import Entry, FolderState

_OPTIMIZER = re.compile(r"optim|(^|[^a-z])opt([^a-z]|$)|exp_avg|moment|velocity|adam", re.I)
_RANDOM = re.compile(r"rng|random|generator", re.I)
_SCHEDULE = re.compile(r"sched|(^|[^a-z])lr([^a-z]|$)|learning_rate", re.I)
_COUNTER = re.compile(r"(step|count|iter|pow)\w*$", re.I)
_DATA = "the position in the data is not restored"


def of_no_resume(audit: Audit, restart: CommandRun) -> str:
    if read := audit.progress(restart).loaded:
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
            f"a restart after save {exact} is exact, so what is lost is back at its first value there, "
            "as the position in the data is at an epoch's end, or early stopping's count after a gain",
        )
    if name := _first(_OPTIMIZER, filter(_COUNTER.search, counters)):
        return first, f"the optimizer's state is not restored ({unlike[name]})"
    if name := _first(_RANDOM, unlike):
        return (
            first,
            f"a random generator is not restored, or the restart draws more from it ({name} differs)",
        )
    return first, _what_is_not_saved(_files_of(save))


def _first_unlike_save(audit: Audit, start: Save) -> tuple[int, Comparison]:
    restart = audit.restart_after(start)
    later = [] if audit.saves_vary else find_saves(restart.history, audit.layout)
    for due, made in zip(audit.saves[audit.progress(restart).number :], later, strict=False):
        expected, actual = _files_of(due), _files_of(made)
        # Names with a time stamp in them are paired by their order.
        if len(expected) == len(actual) and expected.keys() != actual.keys():
            actual = dict(zip(expected, actual.values(), strict=True))
        pair = audit.recorded.produced(expected), restart.produced(actual)
        comparison = audit.comparer.compare(*pair, restart.spec.resume)
        comparison.differences = [each for each in comparison.differences if not each.may_be_a_clock]
        if comparison.differences:
            return due.number, comparison
    return 0, Comparison()


def _files_of(save: Save) -> FolderState:
    return {each.name: Entry("file", each.version.content) for each in save.files if not each.version.is_link}


def _what_is_not_saved(files: FolderState) -> str:
    values = {
        f"{file}, {name}": value
        for file, entry in files.items()
        for name, value in read_values(entry.content.read()).items()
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


def of_unsafe_point(audit: Audit, save: Save, point: KillPoint) -> str:
    history, family = audit.history, audit.layout.names.family
    needed, state = save.needed(audit.layout), point.state_in(history)
    unfinished = [each for each in needed if (each.finished, True) > point.order[:2]]
    for operation in history.operations[save.first : point.index + 1]:
        if operation.kind == Kind.REMOVE and family(operation.name) in {each.family for each in unfinished}:
            return f"{operation.name} is deleted before the new checkpoint is whole"
    for each in unfinished:
        if (
            each.version.born <= point.index
            and each.name in state
            and state[each.name].node == each.version.node
        ):
            if any(
                op.error == "EXDEV" and op.name == each.name
                for op in history.operations[save.first : save.last]
            ):
                return (
                    f"{each.name} is moved in from another filesystem, which copies it under its final name"
                )
            how = "overwritten in place" if each.version.base.size else "written under its final name"
            return f"{each.name} is {how}, so a restart finds it unfinished"
    if unfinished and (done := [each for each in needed if each not in unfinished]):
        return f"one state is spread over files: {done[0].name} is new, and {unfinished[0].name} is not yet"
    drafts = [name for name in state if name not in history.state_after(save.first - 1)]
    return f"the restart stumbles on the unfinished {drafts[0]}" if drafts and unfinished else ""
