"""Does a restart find its checkpoint on an object store that pages its listings, or fails?"""

from dataclasses import replace

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.store_errors import Outage, outages
from trainconform.audit.judge.saving import causes
from trainconform.audit.judge.saving.defects import Defect, Flaw
from trainconform.audit.judge.saving.origins import Origin
from trainconform.audit.judge.violations import AuditViolation, require_finished
from trainconform.audit.runs import CommandRun
from trainconform.harness.verdict import note, partial, scenario
from trainconform.stores import Failure


def check_store_restarts(injector: Injector, save: Save, control: CommandRun) -> None:
    """`control` is the restart after that save, which has resumed."""
    where = f"killed after save {save.number} of {len(injector.baseline.saves)}"
    if any(each.lists for each in control.requests):
        with scenario(f"{where}; listings come in pages of one key"):
            _check_pages(injector, control)
    chosen, total = outages(injector.baseline, save, control, injector.plan.thorough)
    struck = 0
    for outage in chosen:
        with scenario(f"{where}; as it restarts, {outage}"):
            struck += _check_outage(injector, control, outage)
    if struck < total:
        partial(f"{struck} of {total} failures of the store at a restart")


def _check_pages(injector: Injector, control: CommandRun) -> None:
    baseline = injector.baseline
    restart = injector.run(replace(control.spec, page_size=1, what="a restart with listings in pages"))
    try:
        require_finished(restart)
        resumed, usual = baseline.resume_point(restart), baseline.resume_point(control)
        if resumed.save < usual.save:
            raise AuditViolation("where the restart resumed", str(usual), str(resumed), restart)
    except AuditViolation as violation:
        if cut := next((each for each in restart.requests if each.truncated), None):
            text = f"`{cut}` has more pages, and the restart fails to take them all"
            causes.explain(violation, Defect(Flaw.ONE_PAGE, text), Origin())
        raise
    names = [sorted(map(baseline.layout.names.pattern, run.history.end)) for run in (restart, control)]
    if names[0] != names[1] and not baseline.saves_vary:
        note("with listings in pages it keeps other objects, so its rotation may read only the first page")


def _check_outage(injector: Injector, control: CommandRun, outage: Outage) -> bool:
    """Return whether it struck. To fail, to wait, and to fall back to an earlier save are all safe."""
    baseline = injector.baseline
    restart = injector.run(replace(control.spec, outage=outage, what=f"a restart in which {outage}"))
    if not (hit := next((each for each in restart.requests if each.failure), None)):
        return False
    has_saved = bool(baseline.layout.main_files(restart.history))
    has_trained = has_saved or any(each.kind == "step" for each in restart.events)
    if has_trained and not (resumed := baseline.resume_point(restart)).save:
        violation = AuditViolation(
            "where the restart resumed", "from a save, or not at all", str(resumed), restart
        )
        text = f"`{hit}` failed, and the restart takes that to mean that there is no checkpoint"
        causes.explain(violation, Defect(Flaw.ERROR_AS_ABSENT, text), Origin())
        raise violation
    if outage.failure == Failure.CUT_DOWNLOAD and restart.status == 0:
        resumed = baseline.resume_point(restart)
        comparison = baseline.compare(control, restart)
        is_same_save = resumed.save == baseline.resume_point(control).save
        if is_same_save and comparison.differences and injector.is_repeatable(control):
            violation = AuditViolation(
                "the result", "that of a restart with no fault", str(comparison), restart
            )
            text = f"`{hit}` is cut short, and the restart goes on without the rest"
            causes.explain(violation, Defect(Flaw.ERROR_AS_ABSENT, text), Origin())
            raise violation
    return True
