"""The errors for a command that cannot be audited."""

from collections import Counter
from typing import NoReturn

from trainconform.audit.plan import OUT
from trainconform.audit.runs import FOLDER, CommandRun
from trainconform.errors import UsageError

ADVICE_ON_SAVES = "The audit needs at least two saves, and works best with four"
_OUTPUT_LINES = 15


def require_success(run: CommandRun, globs: list[str]) -> None:
    if run.status is None:
        advice = "audit a short job with a few saves, or raise --timeout"
        _refuse(f"the command {run.ending} in an uninterrupted run; {advice}", run)
    if run.status:
        _refuse(f"the command {run.ending} in an uninterrupted run, with no fault injected", run)
    if not run.results:
        _refuse(f"no result: nothing in {OUT} matches --result {' or '.join(globs)}. {_left_by(run)}", run)


def raise_no_checkpoint(run: CommandRun) -> NoReturn:
    problem = f"no checkpoint: nothing in {OUT} was saved more than once"
    _refuse(f"{problem}. {ADVICE_ON_SAVES}. {_left_by(run)}", run)


def short_list(items: list[str], limit: int = 8, separator: str = ", ") -> str:
    return separator.join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def _left_by(run: CommandRun) -> str:
    end = run.history.end
    names = [name.removeprefix(f"{FOLDER}/") for name in sorted(end) if end[name].kind != "folder"]
    text = f"The command left {short_list(names) or 'nothing'} there."
    elsewhere = [name for name, _ in Counter(run.history.written_elsewhere).most_common()]
    return text + (f" Outside it, the command wrote {short_list(elsewhere)}." if elsewhere else "")


def _refuse(problem: str, run: CommandRun) -> NoReturn:
    tail = "".join(f"\n  {line[-500:]}" for line in run.output.splitlines()[-_OUTPUT_LINES:])
    raise UsageError(problem + (f"\nThe end of its output:{tail}" if tail else "\nIt printed nothing."))
