"""Is the command repeatable, and does it resume from a checkpoint?"""

from trainconform.audit.checkpoints.links import stale_links
from trainconform.audit.inject.between_saves import saves_to_kill_after
from trainconform.audit.inject.injector import Injector
from trainconform.audit.judge import causes
from trainconform.audit.judge.losses import Losses, note_lost_work
from trainconform.audit.judge.preconditions import require_resuming
from trainconform.audit.judge.saving.causes import explain_stale_link
from trainconform.audit.judge.store_restarts import check_store_restarts
from trainconform.audit.judge.violations import SOURCE, AuditViolation, require_finished
from trainconform.audit.record.usage_errors import ADVICE_ON_SAVES, ADVICE_ON_THE_STEP
from trainconform.audit.runs import CommandRun
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults.kills import KillPoint
from trainconform.harness.verdict import note, partial, scenario


@clause(
    "audit.repeatable",
    Level.CORE,
    source=SOURCE,
    cost="You cannot tell a faulty resume from run-to-run noise.",
    cure="Seed every RNG and use deterministic kernels. Allow for rounding with --rtol, and give --result "
    "only files that depend on training alone.",
)
def repeatable(injector: Injector) -> None:
    """Two uninterrupted runs of the command give the same result.

    The `--result` files are compared value by value, or as bytes if their format is unknown. A value is
    ignored only if it varies between the runs like a time or an identifier, or if `--ignore` names it.
    """
    baseline = injector.baseline
    comparison = baseline.between_runs
    baseline.ignored |= dict.fromkeys(comparison.ignored)
    if comparison.as_bytes:
        note(f"compared as bytes where the format is unknown: {', '.join(comparison.as_bytes)}")
    if comparison.unused_ignores:
        note(f"--ignore matches nothing in the result: {', '.join(comparison.unused_ignores)}")
    if comparison.differences:
        gap = max(each.relative for each in comparison.differences)
        rounding = f"rounding, since no tensor differs by more than {gap:.1g}; try --rtol {10 * gap:.0e}"
        subject, cause = "the second uninterrupted run's result", rounding if gap < 1e-3 else ""
        raise AuditViolation(subject, "the first's", str(comparison), baseline.recorded, cause)
    if not comparison.compared:
        why = baseline.why_no_result or "the result has no value to compare"
        raise NotRun(f"{why}; give --result a file that depends on training alone")


@clause(
    "audit.resumes",
    Level.CORE,
    source=SOURCE,
    cost="Each kill loses all the training so far.",
    cure="At startup, load the newest checkpoint if there is one, and continue from its step.",
)
def resumes(injector: Injector) -> None:
    """A restart resumes from a checkpoint.

    The command is killed between its last two saves. The restart must read a checkpoint, and its next save
    must not be the run's first save again. Starting over fails, even though it ends on the same weights. So
    does recreating a link such as `last.ckpt` without saving a new checkpoint.

    With `--store`, it must resume from the same save when listings come in pages. And if the store refuses
    its reads, drops them or cuts one short, it may fail or wait, but must not start over.
    """
    baseline = injector.baseline
    save, restart = injector.probe()
    with scenario(f"killed after save {save.number} of {len(baseline.saves)}"):
        _require_clean_restart(injector, restart)
        if not injector.resumes() and len(baseline.saves) > 1:
            actual, cause = str(baseline.resume_point(restart)), causes.of_no_resume(injector, restart)
            raise AuditViolation("where the restart resumed", "from a save", actual, restart, cause)
    _require_no_stale_link(injector)
    if len(baseline.saves) == 1:
        raise NotRun(f"the command saves only once. {ADVICE_ON_SAVES}")
    if baseline.resume_point(restart).is_assumed:
        raise NotRun(f"the restart reads a checkpoint, but its next one shows no step; {ADVICE_ON_THE_STEP}")
    if injector.plan.store:
        check_store_restarts(injector, save, restart)
    note_lost_work(baseline, save, restart)


def _require_clean_restart(injector: Injector, restart: CommandRun) -> None:
    try:
        require_finished(restart)
    except AuditViolation as violation:
        if not (restart.history.reads or restart.history.partial):
            violation.cause = causes.of_no_resume(injector, restart)
        elif restart.status is not None:
            violation.cause = causes.of_crash(restart)
            violation.fix = "Mend the error in the output. It comes even when the checkpoint is intact."
        raise


def _require_no_stale_link(injector: Injector) -> None:
    baseline, history = injector.baseline, injector.baseline.history
    for link in stale_links(history, baseline.layout, baseline.saves):
        times = "once" if link.repeats == 1 else f"{link.repeats} times"
        cause = f"{link.name} is recreated {times} after save {link.save}, with no new checkpoint behind it"
        if link.repeats == 1 and link.is_last:
            note(f"{cause}; the audit assumes that this marks the end of the run")
            continue
        restart = injector.restart(history.state_after(link.index))
        with scenario(f"killed after the last `{history.operations[link.index]}` of save {link.save}"):
            require_finished(restart)
            expected = "from the step at which the link was last created"
            actual = f"{baseline.resume_point(restart)}, so the work since then is lost"
            violation = AuditViolation("where the restart resumed", expected, actual, restart, cause)
            explain_stale_link(violation, injector, link)
            raise violation


@clause(
    "audit.exact-resume",
    Level.CORE,
    source=SOURCE,
    cost="A job that was killed trains a different model from one that was not.",
    cure="Along with the weights, save and restore the optimizer, the scheduler, every RNG state and the "
    "position in the data.",
)
def exact_resume(injector: Injector) -> None:
    """Killed between saves and restarted, the command gives the same result as an uninterrupted run.

    It is killed after an early save and after two consecutive late ones, so that not all of them fall at the
    end of an epoch. With five saves or fewer, it is killed after each.

    In a PyTorch or trainref job, training state must not be lost for good even if the result is the same:
    averaged weights, buffers, the optimizer's state, a loss scale or a schedule.
    """
    baseline = injector.baseline
    if why := baseline.why_incomparable():
        raise NotRun(why)
    require_resuming(injector)
    saves, last = saves_to_kill_after(injector), len(baseline.saves)
    exact = []
    for at, save in enumerate(saves):
        injector.prefetch([KillPoint(each.last) for each in saves[at:]])
        if not baseline.compare(baseline.recorded, injector.restart_after(save)).differences:
            exact.append(save.number)
    if len(saves) < last:
        partial(f"killed after {len(saves)} of {last} saves")
    losses = Losses(injector, saves, exact)
    for save in saves:
        with scenario(f"killed after save {save.number} of {last}"):
            restart = injector.restart_after(save)
            require_finished(restart)
            if save.number not in exact:
                causes.note_first_difference(baseline, restart)
                if others := [str(number) for number in exact if number < last]:
                    note(f"a restart after save {' or '.join(others)} gives the same result")
                actual = str(baseline.compare(baseline.recorded, restart))
                raise losses.explain(AuditViolation("the result", "an uninterrupted run's", actual, restart))
    if lossy := losses.first_lasting():
        with scenario(f"killed after save {lossy.number} of {last}"):
            actual = "it is lost for good, though the result is the same; to allow that, give --ignore NAME"
            restart = injector.restart_after(lossy)
            raise losses.explain(
                AuditViolation("the training state", "an uninterrupted run's", actual, restart)
            )
    losses.note_the_rest()
