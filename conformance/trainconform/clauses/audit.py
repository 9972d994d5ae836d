"""Does a user's own command repeat itself, and go on from a checkpoint?"""

from trainconform.audit import causes
from trainconform.audit.findings import Finding, describe_progress, require_exit
from trainconform.audit.points import Point
from trainconform.audit.subject import Audit
from trainconform.backend import NotRun
from trainconform.clauses.definition import Level, clause
from trainconform.harness.verdict import note, scenario

SOURCE = "this suite's resume and crash clauses"


@clause(
    "audit.repeatable",
    Level.CORE,
    source=SOURCE,
    cost="Nobody can tell a faulty resume from chance.",
    cure="Seed every generator and choose deterministic kernels. Allow for rounding with --rtol, and name "
    "in --result only what training decides.",
)
def repeatable(audit: Audit) -> None:
    """Two plain runs of the command give the same result.

    The files that `--result` names are compared by their values, without time stamps and timings. A format
    that is not known is compared as bytes.
    """
    comparison = audit.repetition
    if comparison.as_bytes:
        note(f"compared as bytes, since the format is not known: {', '.join(comparison.as_bytes)}")
    if comparison.ignored:
        note(f"ignored as time stamps: {'; '.join(comparison.ignored[:5])}")
    if comparison.differences:
        finding = Finding("the second plain run's result", "the first's", str(comparison), audit.recorded)
        if (gap := max(each.relative for each in comparison.differences)) < 1e-3:
            finding.cause = (
                f"rounding, since no tensor differs by more than {gap:.1g}; try --rtol {10 * gap:.0e}"
            )
        raise finding


@clause(
    "audit.resumes",
    Level.CORE,
    source=SOURCE,
    cost="Each kill costs all the training so far.",
    cure="At the start, load the newest checkpoint if there is one, and go on from its step.",
)
def resumes(audit: Audit) -> None:
    """A restart goes on from a checkpoint.

    The command is killed between its last two saves. The restart must read a checkpoint and make fewer saves
    than a plain run. Training again from the start ends on the same weights, and does not pass.
    """
    save, restart = audit.probe
    with scenario(f"killed after save {save.number} of {len(audit.saves)}"):
        require_exit(restart)
        if not audit.resumes:
            finding = Finding(
                "where the restart went on", "from a save", describe_progress(audit, restart), restart
            )
            finding.cause = causes.of_no_resume(audit, restart)
            raise finding


@clause(
    "audit.exact-resume",
    Level.CORE,
    source=SOURCE,
    cost="A job that was killed trains another model than one that was not.",
    cure="Save and restore the optimizer, the schedule, every random generator and the position in the "
    "data, along with the weights.",
)
def exact_resume(audit: Audit) -> None:
    """Killed between saves and restarted, the command gives a plain run's result.

    It is killed after an early save and after two late ones in a row, so that not all are at the end of an
    epoch.
    """
    if audit.repetition.differences:
        raise NotRun("two plain runs differ, so seed the command or give --rtol; see audit.repeatable")
    audit.require_resuming()
    last = len(audit.saves)
    numbers = (
        range(1, last + 1) if audit.request.thorough else {max(1, n) for n in (last // 3, last - 2, last - 1)}
    )
    saves = [audit.saves[number - 1] for number in sorted(numbers)]
    note(f"killed after save {', '.join(str(save.number) for save in saves)} of {last}")
    audit.trials.prepare([Point(save.last) for save in saves])
    exact = [
        each.number for each in saves if not audit.compared(audit.recorded, audit.after(each)).differences
    ]
    for save in saves:
        with scenario(f"killed after save {save.number} of {last}"):
            restart = audit.after(save)
            require_exit(restart)
            if save.number not in exact:
                finding = Finding(
                    "the result", "a plain run's", str(audit.compared(audit.recorded, restart)), restart
                )
                first, finding.cause = causes.of_inexact_resume(audit, save, [n for n in exact if n < last])
                if first:
                    note(first)
                raise finding
