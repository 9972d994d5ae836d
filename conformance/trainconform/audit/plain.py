"""The plain runs, and the errors for a command that cannot be audited."""

from collections import Counter
from typing import NoReturn

from trainconform.audit.request import OUT
from trainconform.audit.runs import FOLDER, Run
from trainconform.errors import UsageError

_OUTPUT_LINES = 15
_NAMES_SHOWN = 8


def require_success(run: Run, globs: list[str]) -> None:
    if run.status is None:
        advice = "audit a short job, with a few saves, or raise --timeout"
        _refuse(f"the command {run.ending} in a plain run; {advice}", run)
    if run.status:
        _refuse(f"the command {run.ending} in a plain run, with no fault injected", run)
    if not run.results:
        _refuse(f"no result: nothing in {OUT} matches --result {' or '.join(globs)}. {_left_by(run)}", run)


def refuse_for_no_checkpoint(run: Run) -> NoReturn:
    advice = "The audit needs at least two saves, and is best with four"
    _refuse(f"no checkpoint: nothing in {OUT} was saved more than once. {advice}. {_left_by(run)}", run)


def _left_by(run: Run) -> str:
    names = [name.removeprefix(f"{FOLDER}/") for name, entry in run.end.items() if entry.kind != "folder"]
    text = f"The command left {_some(names) or 'nothing'} there."
    elsewhere = [name for name, _ in Counter(run.written_elsewhere).most_common()]
    return text + (f" Outside it, the command wrote {_some(elsewhere)}." if elsewhere else "")


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _refuse(problem: str, run: Run) -> NoReturn:
    lines = run.output.splitlines()[-_OUTPUT_LINES:]
    tail = "".join(f"\n  {line[-500:]}" for line in lines)
    raise UsageError(problem + (f"\nThe end of its output:{tail}" if lines else "\nIt printed nothing."))
