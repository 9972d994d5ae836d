"""The first uninterrupted run, and the errors for a command that cannot be audited."""

import errno
import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from trainconform.audit.request import OUT
from trainconform.audit.running import SYSTEM_TEMPORARY
from trainconform.audit.runs import FOLDER, CommandRun, Placement
from trainconform.audit.trials import Trials
from trainconform.errors import UsageError
from trainconform.faults.history import TEMPORARY, Kind
from trainconform.faults.state import is_under

ADVICE_ON_SAVES = "The audit needs at least two saves, and is best with four"
_OUTPUT_LINES = 15
_NAMES_SHOWN = 8


def first_run(trials: Trials) -> tuple[CommandRun, bool]:
    """It settles where the folders of all runs are. Also says if the command needs them on one filesystem.

    On a cluster the checkpoints are not on the node's own disk, so a move from there is a copy.
    """
    run, needs_one = trials.run(), False
    history = run.history
    uses_temporary = history.partial or any(each.name.startswith(TEMPORARY) for each in history.operations)
    if run.status == 0 and run.is_apart and any(map(_is_in_system_temporary, moved_in(run))):
        trials.plain = replace(trials.plain, placement=Placement.OUTPUT)
        run, uses_temporary = trials.run(), True
    if run.status and run.is_apart and uses_temporary:
        # Or else the other filesystem was too small, or runs no programs.
        last = [each.error for each in run.history.operations if each.kind != Kind.REMOVE][-1:]
        needs_one = last == ["EXDEV"] or os.strerror(errno.EXDEV) in run.output
        trials.plain = replace(trials.plain, placement=Placement.NEITHER)
        run = trials.run()
    return run, needs_one


def moved_in(run: CommandRun) -> list[str]:
    """What was renamed into the folder from outside it."""
    renames = (each for each in run.history.operations if each.kind == Kind.RENAME and not each.error)
    return [each.source for each in renames if each.source.startswith(("/", TEMPORARY))]


def moves_from_temporary(run: CommandRun) -> bool:
    return any(source.startswith(TEMPORARY) or _is_in_system_temporary(source) for source in moved_in(run))


def _is_in_system_temporary(path: str) -> bool:
    return any(is_under(path, str(each)) for each in SYSTEM_TEMPORARY) and not is_under(path, str(Path.cwd()))


def require_success(run: CommandRun, globs: list[str]) -> None:
    if run.status is None:
        advice = "audit a short job, with a few saves, or raise --timeout"
        _refuse(f"the command {run.ending} in an uninterrupted run; {advice}", run)
    if run.status:
        _refuse(f"the command {run.ending} in an uninterrupted run, with no fault injected", run)
    if not run.results:
        _refuse(f"no result: nothing in {OUT} matches --result {' or '.join(globs)}. {_left_by(run)}", run)


def refuse_for_no_checkpoint(run: CommandRun) -> NoReturn:
    _refuse(
        f"no checkpoint: nothing in {OUT} was saved more than once. {ADVICE_ON_SAVES}. {_left_by(run)}", run
    )


def _left_by(run: CommandRun) -> str:
    end = run.history.end
    names = [name.removeprefix(f"{FOLDER}/") for name in sorted(end) if end[name].kind != "folder"]
    text = f"The command left {_some(names) or 'nothing'} there."
    elsewhere = [name for name, _ in Counter(run.history.written_elsewhere).most_common()]
    return text + (f" Outside it, the command wrote {_some(elsewhere)}." if elsewhere else "")


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _refuse(problem: str, run: CommandRun) -> NoReturn:
    lines = run.output.splitlines()[-_OUTPUT_LINES:]
    tail = "".join(f"\n  {line[-500:]}" for line in lines)
    raise UsageError(problem + (f"\nThe end of its output:{tail}" if lines else "\nIt printed nothing."))
