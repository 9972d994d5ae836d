"""Runs an audit from its plan to its report."""

import os
import re
import shlex
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.kill_points import SaveKillPoints
from trainconform.audit.judge.saving.store_fixes import store_fix
from trainconform.audit.judge.violations import AuditViolation
from trainconform.audit.plan import LATEST, OUT, AuditPlan
from trainconform.audit.progress import Progress
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.record.usage_errors import short_list
from trainconform.audit.record.workers import WorkerPool
from trainconform.audit.runs import CommandRun, Placement
from trainconform.backend import NotRun, Unsupported
from trainconform.clause import Clause
from trainconform.errors import UsageError
from trainconform.faults.state import restore
from trainconform.harness import verdict
from trainconform.harness.loading import Graded
from trainconform.result import Outcome, Report, Result
from trainconform.shell import command_line

# The likeliest faults first, and of the others those that need no further runs.
_ORDER = (
    *("audit.repeatable", "audit.resumes", "audit.exact-resume", "audit.keeps-checkpoints"),
    *("audit.kill-during-save", "audit.synced", "audit.write-error", "audit.damaged-newest"),
    *("audit.power-cut", "audit.sync-error"),
)
_INTERRUPTED = "the audit was interrupted before this clause had a verdict"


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
) -> tuple[Report, bool]:
    """The report, and whether Ctrl-C cut the audit short."""
    began = time.monotonic()
    graded = Graded(command_line(plan.command), "", "", {}, [], [], store=plan.store)
    if [each.id for each in clauses] == ["audit.repeatable"]:
        plan = replace(plan, workers=1)  # it needs no restarts
    results: dict[str, Result] = {}
    pending = sorted(clauses, key=lambda each: (*_ORDER, each.id).index(each.id))
    with closing(WorkerPool(plan)) as pool, new_display(graded, len(clauses)) as display:
        progress = Progress(display.remark, bool(plan.saves))
        pool.on_start, pool.on_wait = progress.starting, progress.waiting
        injector = None
        with suppress(KeyboardInterrupt):
            injector = Injector(plan, pool, Baseline(plan, pool))
            injector.results = results
            _announce(injector, pending, progress, display)
            for clause in pending:
                display.start(clause.id)
                results[clause.id] = _run_clause(clause, injector, pool.scratch)
                progress.clause_finished()
                display.finish(results[clause.id])
    options = [
        *(_describe_setup(injector, pool) if injector else []),
        *pool.remarks,
        f"{pool.run_count} runs of the command",
    ]
    found = [
        results.get(each.id) or Result(each.id, each.level, Outcome.NOT_RUN, _INTERRUPTED) for each in clauses
    ]
    report = Report(replace(graded, options=options), found, round(time.monotonic() - began, 3))
    return report, len(results) < len(clauses)


def _announce(injector: Injector, clauses: Sequence[Clause], progress: Progress, display: Display) -> None:
    baseline = injector.baseline
    if not baseline.saves:
        return
    extra = sum(len(SaveKillPoints(save, baseline).all) for save in baseline.saves if injector.plan.thorough)
    pace = baseline.recorded.seconds / len(baseline.recordings)
    estimate = progress.expect([each.id for each in clauses], pace, extra)
    saves = "once" if len(baseline.saves) == 1 else f"{len(baseline.saves)} times"
    display.say(
        f"An uninterrupted run takes {baseline.first.seconds:.1f} s and saves {saves}. "
        f"The audit needs {estimate}.\n"
    )


def _describe_setup(injector: Injector, pool: WorkerPool) -> list[str]:
    plan, baseline = injector.plan, injector.baseline
    saves, workers, view = baseline.saves, len(baseline.recordings), baseline.spec.view
    result = short_list(list(baseline.result_of(baseline.recorded)))
    result += f" (chosen by the audit: {baseline.chosen}; --result names others)" if baseline.chosen else ""
    lines = [f"result: {result}" + (f", within {plan.rtol:g}" if plan.rtol else "")]
    if saves:
        names = short_list([each.name for each in saves[-1].files], 4)
        lines.append(f"checkpoint: {names}, the last of {len(saves)} saves")
    if baseline.recorded.is_cut:
        lines.append(f"each run was ended after save {len(saves)}")
    if plan.store:
        lines.append(f"{OUT} was in a bucket on {baseline.recorded.server}, and each run had a fresh disk")
        if plan.allow_write:
            lines.append(f"restarts kept what earlier runs left in {short_list(list(plan.allow_write))}")
    if plan.runs_in_a_copy:
        hidden = f", without these outputs of earlier runs: {short_list(sorted(view.hidden))}"
        lines.append(
            f"the command ran in a private copy of the current folder{hidden if view.hidden else ''}"
        )
    if saves and baseline.saves_vary:
        lines.append("the number of saves varies between runs, so only starting over counts as lost work")
    if plan.resume_args:
        lines.append(f"restarts add: {shlex.join(plan.resume_args)}")
    if injector.latest:
        lines.append(f"{LATEST} is the newest of {injector.latest.pattern.replace('#', '*')}")
    # tox sets it, and a real job may not have it.
    if (seed := os.environ.get("PYTHONHASHSEED", "")).isdecimal():
        lines.append(f"all runs had PYTHONHASHSEED={seed}, so the verdicts hold only where it is fixed")
    if baseline.ranks:
        why = "the command needs it" if baseline.needs_network else "the system allows no private one"
        network = "a private network" if pool.has_private_network else f"the machine's network, since {why}"
        lines.append(f"ranks {short_list(list(map(str, baseline.ranks)))} ran on {network}")
    if warm := baseline.spec.warm:
        who = "ranks" if warm.ranks else "runs"
        lines.append(f"{who} were forks of a process that had imported the job's libraries")
    if plan.workers and workers < plan.workers:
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
    result = Result(clause.id, clause.level, Outcome.PASS, rerun=plan.rerun_command(clause))
    try:
        clause.check(injector)
    except AuditViolation as violation:
        if not injector.holds_alone(violation.run):
            return _run_clause(clause, injector, scratch)
        result = result.violated(violation, violation.run.output[-4000:] if violation.see_output else "")
        fix = store_fix(clause.id, violation.flaw, violation.fix) if plan.store else violation.fix
        result = replace(result, cause=violation.cause, fix=fix, timeline=violation.timeline)
        if plan.keep:
            _keep_folders(violation.run, scratch / "kept" / clause.id)
    except NotRun as reason:
        result = result.not_run(reason)
    except Unsupported as reason:
        result = replace(result, outcome=Outcome.UNSUPPORTED, message=str(reason), lacking_in="neither")
    except UsageError:
        raise
    except Exception as error:
        message = f"the suite itself failed: {verdict.describe(error)}"
        result = replace(result, outcome=Outcome.ERROR, message=message, output=traceback.format_exc())
    if ignored:
        verdict.note(f"ignored: {short_list(list(ignored), 20, '; ')}")
    result = replace(result, seconds=round(time.monotonic() - began, 3)).with_remarks(verdict.take_remarks())
    return (
        _with_the_users_paths(result, injector.baseline.recorded.local_root)
        if plan.runs_in_a_copy
        else result
    )


def _with_the_users_paths(result: Result, copy: Path) -> Result:
    """A path in the private copy means nothing to the user, and is gone when the audit ends."""
    inside = re.compile(re.sub(r"(?<=/)\d\d(?=/run/)", r"\\d\\d", re.escape(f"{copy}/"), count=1))
    texts = {name: getattr(result, name) for name in ("message", "actual", "cause", "fix", "output")}
    notes = [inside.sub("", each) for each in result.notes]
    return replace(result, notes=notes, **{name: inside.sub("", text) for name, text in texts.items()})  # type: ignore[arg-type]


def _keep_folders(run: CommandRun, folder: Path) -> None:
    restore(run.history.start, folder / "before")
    restore(run.history.end, folder / "after")
    (folder / "output.txt").write_text(run.output, encoding="utf-8")
    verdict.note(f"its folders are kept in {folder}")
