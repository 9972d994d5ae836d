"""Runs an audit from its plan to its report."""

import shlex
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.kill_points import SaveKillPoints
from trainconform.audit.judge.violations import AuditViolation
from trainconform.audit.plan import AuditPlan
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.record.usage_errors import short_list
from trainconform.audit.record.workers import WorkerPool
from trainconform.audit.runs import CommandRun, Placement
from trainconform.backend import NotRun
from trainconform.clause import Clause
from trainconform.errors import UsageError
from trainconform.faults.state import restore
from trainconform.harness import verdict
from trainconform.harness.loading import Graded
from trainconform.result import Outcome, Report, Result

_TYPICAL_RUNS = {
    "audit.resumes": 1,
    "audit.exact-resume": 2,
    "audit.kill-during-save": 10,
    "audit.write-error": 8,
    "audit.damaged-newest": 2,
}


class Display(Protocol):
    """Shows the audit's progress."""

    def start(self, clause_id: str) -> None: ...

    def finish(self, result: Result) -> None: ...

    def say(self, text: str) -> None: ...

    def remark(self, text: str) -> None: ...


def run_audit(
    plan: AuditPlan,
    clauses: Sequence[Clause],
    new_display: Callable[[Graded, int], AbstractContextManager[Display]],
) -> Report:
    began = time.monotonic()
    graded = Graded(shlex.join(plan.command), "", "", {}, [], [])
    with closing(WorkerPool(plan)) as pool, new_display(graded, len(clauses)) as display:

        def show_time_left(run: int) -> None:
            total, each = max(expected_runs, run), (time.monotonic() - began) / (run - 1)
            display.remark(f"run {run} of about {total}, {each * (total - run + 1):.0f} s left")

        pool.on_run = lambda run: display.remark(f"uninterrupted run {run}")
        baseline = Baseline(plan, pool)
        expected_runs = pool.run_count + _announce_runs(plan, baseline, clauses, display)
        pool.on_run = show_time_left
        injector, results = Injector(plan, pool, baseline), []
        for clause in clauses:
            display.start(clause.id)
            results.append(_run_clause(clause, injector, pool.scratch))
            display.finish(results[-1])
    options = [*_describe_setup(plan, baseline), f"{pool.run_count} runs of the command"]
    return Report(replace(graded, options=options), results, round(time.monotonic() - began, 3))


def _announce_runs(plan: AuditPlan, baseline: Baseline, clauses: Sequence[Clause], display: Display) -> int:
    """Estimate how many more runs the clauses need, and tell the user."""
    if not baseline.saves:
        return 0
    runs, seconds = sum(_TYPICAL_RUNS.get(clause.id, 0) for clause in clauses), baseline.recorded.seconds
    if plan.thorough and any(clause.id == "audit.kill-during-save" for clause in clauses):
        runs += sum(len(SaveKillPoints(save, baseline).all) for save in baseline.saves)
    saves = "once" if len(baseline.saves) == 1 else f"{len(baseline.saves)} times"
    display.say(
        f"An uninterrupted run takes {seconds:.1f} s and saves {saves}. "
        f"The audit needs about {runs} more runs, or {runs * seconds:.0f} s.\n"
    )
    return runs


def _describe_setup(plan: AuditPlan, baseline: Baseline) -> list[str]:
    saves, workers = baseline.saves, len(baseline.recordings)
    lines = [
        f"result: {', '.join(baseline.recorded.results)}" + (f", within {plan.rtol:g}" if plan.rtol else "")
    ]
    if saves:
        names = short_list([each.name for each in saves[-1].files], 4)
        lines.append(f"checkpoint: {names}, the last of {len(saves)} saves")
    if saves and baseline.saves_vary:
        lines.append("the number of saves varies between runs, so only starting over counts as lost work")
    if plan.resume_args:
        lines.append(f"restarts add: {shlex.join(plan.resume_args)}")
    if workers < plan.workers:
        lines.append(
            f"restarts ran {workers} at a time: parallel runs failed, or wrote their files differently"
        )
    if baseline.needs_one_filesystem:
        lines.append("TMPDIR and {out} shared a filesystem, because the command fails otherwise")
    elif baseline.spec.placement == Placement.OUTPUT:
        lines.append(
            "{out} was on a different filesystem from /tmp, because the command moves files from /tmp"
        )
    if why := baseline.history.partial:
        lines.append(f"partial coverage: {why}. Syncs and file operations in native code were not tested")
    return lines


def _run_clause(clause: Clause, injector: Injector, scratch: Path) -> Result:
    began, plan, ignored = time.monotonic(), injector.plan, injector.baseline.ignored
    verdict.take_remarks()
    ignored.clear()
    result = Result(clause.id, clause.level, Outcome.PASS, rerun=plan.rerun_command(clause.id))
    try:
        clause.check(injector)
    except AuditViolation as violation:
        result = result.violated(violation, violation.run.output[-4000:] if violation.see_output else "")
        result = replace(result, cause=violation.cause, fix=violation.fix, timeline=violation.timeline)
        if plan.keep:
            _keep_folders(violation.run, scratch / "kept" / clause.id)
    except NotRun as reason:
        result = result.not_run(reason)
    except UsageError:
        raise
    except Exception as error:
        message = f"the suite itself failed: {verdict.describe(error)}"
        result = replace(result, outcome=Outcome.ERROR, message=message, output=traceback.format_exc())
    if ignored:
        verdict.note(f"ignored: {short_list(list(ignored), 20, '; ')}")
    return replace(result, seconds=round(time.monotonic() - began, 3)).with_remarks(verdict.take_remarks())


def _keep_folders(run: CommandRun, folder: Path) -> None:
    restore(run.history.start, folder / "before")
    restore(run.history.end, folder / "after")
    (folder / "output.txt").write_text(run.output, encoding="utf-8")
    verdict.note(f"its folders are kept in {folder}")
