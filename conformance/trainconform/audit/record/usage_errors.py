"""The errors for a command that cannot be audited."""

from collections import Counter
from typing import NoReturn

from trainconform.audit.plan import OUT, AuditPlan
from trainconform.audit.runs import FOLDER, CommandRun
from trainconform.errors import UsageError
from trainconform.faults.history import TEMPORARY

ADVICE_ON_SAVES = "The audit needs at least two saves, and works best with four"
ADVICE_ON_THE_STEP = (
    "restore the step from a file that the audit can read, such as JSON, or audit a short job that saves at "
    "fixed steps, without --saves"
)
_OUTPUT_LINES = 15


def require_success(run: CommandRun, plan: AuditPlan) -> None:
    if run.status is None:
        advice = (
            "raise --timeout, or make it save sooner" if plan.saves else "give --saves 4, or raise --timeout"
        )
        _refuse(f"the command {run.ending} in an uninterrupted run; {advice}", run)
    if run.status:
        _refuse(f"the command {run.ending} in an uninterrupted run, with no fault injected", run)


def require_results(run: CommandRun, plan: AuditPlan) -> None:
    if plan.results and not run.results:
        problem = f"no result: nothing {_where(plan)} matches --result {' or '.join(plan.globs)}"
        advice = " With --saves a run ends early, so leave out --result." if run.is_cut else ""
        _refuse(f"{problem}. {_left_by(run, plan)}{advice}", run)


def raise_no_checkpoint(run: CommandRun, plan: AuditPlan) -> NoReturn:
    problem = f"no checkpoint: nothing {_where(plan)} was saved more than once"
    _refuse(f"{problem}. {ADVICE_ON_SAVES}. {_left_by(run, plan)}", run)


def _where(plan: AuditPlan) -> str:
    return f"in {OUT}" if plan.has_out else "that it wrote in the current folder"


def short_list(items: list[str], limit: int = 8, separator: str = ", ") -> str:
    return separator.join(items[:limit]) + (f" and {len(items) - limit} more" if len(items) > limit else "")


def _left_by(run: CommandRun, plan: AuditPlan) -> str:
    end, prefix = run.history.end, f"{FOLDER}/" * plan.has_out
    names = [name.removeprefix(prefix) for name in sorted(end) if end[name].kind != "folder"]
    text = f"The command left {short_list(names) or 'nothing'} there."
    elsewhere = [name for name, _ in Counter(run.history.written_elsewhere).most_common()]
    if any(each.name.startswith(TEMPORARY) and each.span for each in run.history.operations) and not names:
        text += " It wrote in its temporary folder, which a restart would not find."
    return text + (f" Outside it, the command wrote {short_list(elsewhere)}." if elsewhere else "")


def _refuse(problem: str, run: CommandRun) -> NoReturn:
    tail = "".join(f"\n  {line[-500:]}" for line in run.output.splitlines()[-_OUTPUT_LINES:])
    raise UsageError(problem + (f"\nThe end of its output:{tail}" if tail else "\nIt printed nothing."))
