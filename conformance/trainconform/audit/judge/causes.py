"""What the files show about a restart that went wrong."""

import re

from trainconform.audit.checkpoints.saves import Save, find_saves
from trainconform.audit.inject.injector import Injector
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.runs import CommandRun
from trainconform.faults.state import DirEntry, FolderState
from trainconform.harness.verdict import note


def of_crash(restart: CommandRun) -> str:
    """The last Python traceback's error, and the innermost line of the user's own code in it."""
    _, found, traceback = restart.output.rpartition("Traceback (most recent call last):\n")
    error = re.search(r"^\S.*", traceback, re.MULTILINE) if found else None
    if error is None:
        return ""
    frames = re.findall(r'^  File "(/.+)", line (\d+)', traceback[: error.start()], re.MULTILINE)
    own = [f"\nat {file}:{line}" for file, line in frames if not re.search(r"-packages/|/lib/python3", file)]
    return f"the restart raises {error[0][:200]}{''.join(own[-1:])}"


def of_no_resume(injector: Injector, restart: CommandRun) -> str:
    if read := injector.baseline.resume_point(restart).loaded:
        return f"it opened {read[-1]}, but did not restore the step from it"
    return f"the audit did not see it open a checkpoint. {injector.plan.advice_on_resume_args()}"


def note_first_difference(baseline: Baseline, restart: CommandRun) -> None:
    """Note the first of the restart's saves that differs from the baseline's."""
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
            return


def _files_of(save: Save) -> FolderState:
    files = (each for each in save.files if not each.version.is_link)
    return {each.name: DirEntry("file", each.version.content) for each in files}
