"""Guesses the cause of a violation. A cause explains a verdict, and never decides one."""

import re
from collections.abc import Iterable

from trainconform.audit.checkpoints.saves import Save, find_saves
from trainconform.audit.inject.injector import Injector
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.runs import CommandRun
from trainconform.audit.values.comparison import ValueDifference
from trainconform.audit.values.formats.tree import RawBytes
from trainconform.audit.values.reading import read_values
from trainconform.faults.state import DirEntry, FolderState
from trainconform.harness.verdict import note

_OPTIMIZER = re.compile(r"optim|(^|[^a-z])opt([^a-z]|$)|exp_avg|moment|velocity|adam", re.I)
_RANDOM = re.compile(r"rng|random|generator", re.I)
_SCHEDULE = re.compile(r"sched|(^|[^a-z])lr([^a-z]|$)|learning_rate", re.I)
_COUNTER = re.compile(r"(step|count|iter|pow)\w*$", re.I)


def of_no_resume(injector: Injector, restart: CommandRun) -> str:
    if read := injector.baseline.resume_point(restart).loaded:
        return f"it opened {read[-1]}, but did not restore the step from it"
    return f"the audit did not see it open a checkpoint. {injector.plan.advice_on_resume_args()}"


def of_inexact_resume(baseline: Baseline, save: Save, restart: CommandRun, exact_after: list[int]) -> str:
    """`restart` followed `save`. Restarts after the saves numbered `exact_after` were exact."""
    differences = {f"{each.file}, {each.name}": each for each in _note_first_difference(baseline, restart)}
    scalars = [name for name, each in differences.items() if each.is_scalar]
    if name := _first(_SCHEDULE, scalars):
        return f"the learning-rate schedule is not restored ({differences[name]})"
    if exact_after:
        return (
            f"a restart after save {' and '.join(map(str, exact_after))} is exact, so the lost state has its "
            "initial value there, like the position in the data at the end of an epoch, or an early-stopping "
            "counter after an improvement"
        )
    if name := _first(_OPTIMIZER, filter(_COUNTER.search, scalars)):
        return f"the optimizer state is not restored ({differences[name]})"
    if name := _first(_RANDOM, differences):
        return f"an RNG state is not restored, or the restart draws more numbers from it ({name} differs)"
    return _missing_state(save)


def _note_first_difference(baseline: Baseline, restart: CommandRun) -> list[ValueDifference]:
    """Note the first of the restart's saves that differs from the baseline's, and return the differences."""
    later = [] if baseline.saves_vary else find_saves(restart.history, baseline.layout)
    for save, made in zip(baseline.saves[baseline.resume_point(restart).save :], later, strict=False):
        expected, actual = _files_of(save), _files_of(made)
        # File names that contain a timestamp are paired in order.
        if len(expected) == len(actual) and expected.keys() != actual.keys():
            actual = dict(zip(expected, actual.values(), strict=True))
        files = baseline.recorded.for_comparison(expected), restart.for_comparison(actual)
        comparison = baseline.comparer.compare(*files, restart.spec.resume)
        comparison.differences = [each for each in comparison.differences if not each.may_be_a_clock]
        if comparison.differences:
            note(f"save {save.number} is the first to differ: {comparison}")
            return comparison.differences
    return []


def _files_of(save: Save) -> FolderState:
    files = (each for each in save.files if not each.version.is_link)
    return {each.name: DirEntry("file", each.version.content) for each in files}


def _missing_state(save: Save) -> str:
    values = {
        f"{file}, {name}": value
        for file, entry in _files_of(save).items()
        for name, value in read_values(entry.content.read()).items()
    }
    if any(isinstance(value, RawBytes) for value in values.values()):
        return ""
    kinds = {"optimizer state": _OPTIMIZER, "RNG state": _RANDOM}
    if absent := [kind for kind, pattern in kinds.items() if not _first(pattern, values)]:
        return f"the checkpoint has no {' and no '.join(absent)}"
    return (
        "the optimizer's counters and the saved RNG states match, so the position in the data is not "
        "restored, or another RNG is in use"
    )


def _first(pattern: re.Pattern[str], names: Iterable[str]) -> str:
    return next(filter(pattern.search, names), "")
