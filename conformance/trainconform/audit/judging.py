"""Runs an audit's clauses, and gives each its outcome."""

import shlex
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Protocol

from trainconform.audit.findings import Finding
from trainconform.audit.points import SavePoints
from trainconform.audit.request import Request
from trainconform.audit.runs import Placement
from trainconform.audit.scratch import Scratch
from trainconform.audit.subject import Audit
from trainconform.audit.trials import Trials
from trainconform.backend import NotRun
from trainconform.clause import Clause
from trainconform.errors import UsageError
from trainconform.harness import verdict
from trainconform.harness.loading import Graded
from trainconform.result import Outcome, Report, Result

_USUAL_RUNS = {
    "audit.resumes": 1,
    "audit.exact-resume": 2,
    "audit.kill-during-save": 10,
    "audit.write-error": 8,
    "audit.damaged-newest": 2,
}
_MOST_IGNORED_SHOWN = 20


class Display(Protocol):
    """Shows the audit while it runs."""

    def start(self, clause_id: str) -> None: ...

    def finish(self, result: Result) -> None: ...

    def say(self, text: str) -> None: ...

    def remark(self, text: str) -> None: ...


def run_audit(
    request: Request,
    clauses: Sequence[Clause],
    display: Callable[[Graded, int], AbstractContextManager[Display]],
) -> Report:
    began = time.monotonic()
    graded = Graded(shlex.join(request.command), "", "", {}, [], [])
    with closing(Scratch(request)) as scratch, display(graded, len(clauses)) as progress:
        pace = _Pace(progress)
        audit = Audit(request, Trials(request, scratch, pace.on_run))
        pace.announce(audit, clauses)
        results = []
        for clause in clauses:
            progress.start(clause.id)
            results.append(_judge(clause, audit, scratch))
            progress.finish(results[-1])
    return Report(replace(graded, options=_set_up(audit)), results, round(time.monotonic() - began, 3))


class _Pace:
    """Says how far the audit is, and how long it will still take."""

    def __init__(self, progress: Display) -> None:
        self._progress = progress
        self._planned = 0
        self._began = time.monotonic()

    def on_run(self, count: int) -> None:
        if not self._planned:
            self._progress.remark(f"uninterrupted run {count}")
            return
        planned, each = max(self._planned, count), (time.monotonic() - self._began) / (count - 1)
        self._progress.remark(f"run {count} of about {planned}, {each * (planned - count + 1):.0f} s left")

    def announce(self, audit: Audit, clauses: Sequence[Clause]) -> None:
        self._planned = audit.trials.count
        if not audit.saves:
            return
        more, seconds = sum(_USUAL_RUNS.get(clause.id, 0) for clause in clauses), audit.recorded.seconds
        if audit.request.thorough and any(clause.id == "audit.kill-during-save" for clause in clauses):
            more += sum(len(SavePoints(save, audit.history, audit.layout).every) for save in audit.saves)
        self._planned += more
        saves = "once" if len(audit.saves) == 1 else f"{len(audit.saves)} times"
        self._progress.say(
            f"An uninterrupted run takes {seconds:.1f} s and saves {saves}. "
            f"About {more} more runs, or {more * seconds:.0f} s.\n"
        )


def _set_up(audit: Audit) -> list[str]:
    request, workers = audit.request, len(audit.trials.recordings)
    lines = [
        f"result: {', '.join(audit.recorded.results)}"
        + (f", within {request.rtol:g}" if request.rtol else "")
    ]
    if audit.saves:
        names = [each.name for each in audit.saves[-1].files]
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        lines.append(f"checkpoint: {', '.join(names[:4])}{more}, the last of {len(audit.saves)} saves")
    if audit.saves and audit.saves_vary:
        lines.append(
            "the uninterrupted runs saved unequally often, so only a restart from nothing counts as lost work"
        )
    if request.resume_args:
        lines.append(f"restarts add: {shlex.join(request.resume_args)}")
    if workers < request.workers:
        lines.append(
            f"trials ran {workers} at a time: runs side by side failed, or differed in their file operations"
        )
    if audit.needs_one_filesystem:
        lines.append("TMPDIR was beside {out}, since the command fails if they are on different filesystems")
    elif audit.recorded.spec.placement == Placement.OUTPUT:
        lines.append("{out} was on another filesystem than /tmp, from which the command moves files in")
    if why := audit.history.partial:
        lines.append(f"partial coverage: {why}. Operations inside native code, and syncs, were not reached")
    return [*lines, f"{audit.trials.count} runs of the command"]


def _judge(clause: Clause, audit: Audit, scratch: Scratch) -> Result:
    began = time.monotonic()
    verdict.take_remarks()
    audit.ignored.clear()
    result = Result(clause.id, clause.level, Outcome.PASS, rerun=audit.request.rerun_command(clause.id))
    try:
        clause.check(audit)
    except Finding as finding:
        output = finding.run.output[-4000:] if finding.see_output else ""
        result = replace(result.violated(finding, output), cause=finding.cause, timeline=finding.timeline)
        if audit.request.keep:
            verdict.note(f"its folders are kept in {scratch.keep(clause.id, finding.run)}")
    except NotRun as reason:
        result = result.not_run(reason)
    except UsageError:
        raise
    except Exception as error:
        message = f"the suite itself failed: {verdict.describe(error)}"
        result = replace(result, outcome=Outcome.ERROR, message=message, output=traceback.format_exc())
    if ignored := list(audit.ignored):
        more = len(ignored) - _MOST_IGNORED_SHOWN
        verdict.note(
            f"ignored: {'; '.join(ignored[:_MOST_IGNORED_SHOWN])}"
            + (f"; and {more} more" if more > 0 else "")
        )
    return replace(result, seconds=round(time.monotonic() - began, 3)).with_remarks(verdict.take_remarks())
