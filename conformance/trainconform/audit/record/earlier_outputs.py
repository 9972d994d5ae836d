"""Hides what earlier, real runs left in the user's folder, so that the audited job starts from scratch."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path, PurePath

from trainconform.audit.checkpoints.layout import learn_layout
from trainconform.audit.runs import CommandRun, LocalFiles, View

_MAX_ROUNDS = 4
_MAX_GUESSES = 3
_NUMBER = re.compile(r"\d+")

Attempt = Callable[[View], CommandRun]


def first_clean_run(attempt: Attempt) -> CommandRun:
    """A run in which the command changed none of the user's files. Its spec has the view for that."""
    run = _settled(attempt(View()), attempt)
    if run.status is None or (run.status == 0 and learn_layout(run, run)):
        return run
    # It may have resumed from a finished run, or refused to start beside one. If so, without those files it
    # writes others like them.
    for suspects in _suspects(run)[:_MAX_GUESSES]:
        view = run.spec.view
        trial = attempt(replace(view, hidden=view.hidden | suspects))
        if trial.status == 0 and _like_written(trial, suspects):
            return _settled(trial, attempt)
    return run


def _settled(run: CommandRun, attempt: Attempt) -> CommandRun:
    for _ in range(_MAX_ROUNDS):
        view, used = run.spec.view, run.inputs
        outputs = _outputs_among_inputs(run) - view.hidden - view.tracked
        if not (outputs or used.opened - view.opened):
            break
        view = replace(view, opened=view.opened | used.opened)
        trial = attempt(replace(view, hidden=view.hidden | outputs))
        needed = frozenset(name for name in [*used.read, *used.updated] if _is_among(name, outputs))
        if trial.status != 0 and needed:
            # It cannot do without them, as with settings that it reads and writes back.
            hidden = frozenset(
                each for each in outputs if not any(_is_among(name, {each}) for name in needed)
            )
            trial = attempt(
                replace(view, hidden=view.hidden | hidden, tracked=view.tracked | (needed & used.changed))
            )
            return trial if trial.status == 0 else run
        run = trial
    return run


def _outputs_among_inputs(run: CommandRun) -> frozenset[str]:
    return frozenset(run.inputs.changed) | _like_written(run, _with_folders(run.inputs.present))


def _like_written(run: CommandRun, names: frozenset[str]) -> frozenset[str]:
    """Those of the names that differ at most in their numbers from one that the run made."""
    patterns = {_NUMBER.sub("#", name) for name in (run.local or LocalFiles.of(run.history)).made}
    return frozenset(name for name in names if _NUMBER.sub("#", name) in patterns)


def _suspects(run: CommandRun) -> list[frozenset[str]]:
    """For each file that it read, newest first: that file or its numbered folder, with their like."""
    read = [name for name in run.inputs.read if not name.endswith((".py", ".sh"))]
    names, groups = _with_folders(run.inputs.present), {}
    for name in sorted(read, key=lambda name: -Path(name).lstat().st_mtime if Path(name).exists() else 0):
        numbered = (str(each) for each in reversed(PurePath(name).parents) if _NUMBER.search(each.name))
        pattern = _NUMBER.sub("#", next(numbered, name))
        groups[pattern] = frozenset(each for each in names if _NUMBER.sub("#", each) == pattern)
    # The files of one checkpoint may only be missing together.
    together = [frozenset().union(*groups.values())] if len(groups) > 1 else []
    return [*list(groups.values())[: _MAX_GUESSES - 1], *together]


def _with_folders(names: frozenset[str]) -> frozenset[str]:
    return names | {str(folder) for name in names for folder in PurePath(name).parents[:-1]}


def _is_among(name: str, others: frozenset[str] | set[str]) -> bool:
    return not _with_folders(frozenset([name])).isdisjoint(others)
