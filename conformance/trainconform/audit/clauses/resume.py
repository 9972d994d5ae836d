"""Does a user's own command repeat itself, and go on from a checkpoint?"""

from trainconform.audit import causes, plain
from trainconform.audit.findings import Finding, require_exit
from trainconform.audit.links import idle_links
from trainconform.audit.subject import Audit
from trainconform.backend import NotRun
from trainconform.clause import Level, clause
from trainconform.faults.kills import KillPoint
from trainconform.harness.verdict import note, partial, scenario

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
    """Two uninterrupted runs of the command give the same result.

    The files that `--result` names are compared by their values, and what is in no known format as bytes. A
    value is passed over only if it differs between the runs as a clock or an identifier does, or is named in
    `--ignore`.
    """
    comparison = audit.repetition
    audit.ignored |= dict.fromkeys(comparison.ignored)
    if comparison.as_bytes:
        note(f"compared as bytes where the format is not known: {', '.join(comparison.as_bytes)}")
    if comparison.unused_ignores:
        note(f"--ignore names nothing in the result: {', '.join(comparison.unused_ignores)}")
    if comparison.differences:
        finding = Finding(
            "the second uninterrupted run's result", "the first's", str(comparison), audit.recorded
        )
        if (gap := max(each.relative for each in comparison.differences)) < 1e-3:
            finding.cause = (
                f"rounding, since no tensor differs by more than {gap:.1g}; try --rtol {10 * gap:.0e}"
            )
        raise finding
    if not comparison.compared:
        raise NotRun("the result has no value to compare; name in --result a file that training decides")


@clause(
    "audit.resumes",
    Level.CORE,
    source=SOURCE,
    cost="Each kill costs all the training so far.",
    cure="At the start, load the newest checkpoint if there is one, and go on from its step.",
)
def resumes(audit: Audit) -> None:
    """A restart goes on from a checkpoint.

    The command is killed between its last two saves. The restart must read a checkpoint, and what it writes
    next must be a later save than the first. Training again from the start ends on the same weights, and does
    not pass. Nor does a link to the newest checkpoint that is made anew with nothing new behind it.
    """
    save, restart = audit.probe()
    with scenario(f"killed after save {save.number} of {len(audit.saves)}"):
        require_exit(restart)
        if not audit.resumes() and len(audit.saves) > 1:
            actual, cause = str(audit.progress(restart)), causes.of_no_resume(audit, restart)
            raise Finding("where the restart went on", "from a save", actual, restart, cause)
    _require_saves_behind_links(audit)
    if len(audit.saves) == 1:
        raise NotRun(f"the command saves only once. {plain.ADVICE_ON_SAVES}")


def _require_saves_behind_links(audit: Audit) -> None:
    for link in idle_links(audit.history, audit.layout, audit.saves):
        times = "once" if link.idle == 1 else f"{link.idle} times"
        cause = f"{link.name} is made anew {times} after save {link.save}, with no new checkpoint behind it"
        if link.idle == 1 and link.is_last:
            note(f"{cause}; that is taken for the run's end")
            continue
        restart = audit.trials.restart(audit.history.state_after(link.index))
        with scenario(f"killed after the last `{audit.history.operations[link.index]}` of save {link.save}"):
            require_exit(restart)
            actual = f"{audit.progress(restart)}, so the work since then is lost"
            raise Finding(
                "where the restart went on", "from where the link was last made", actual, restart, cause
            )


@clause(
    "audit.exact-resume",
    Level.CORE,
    source=SOURCE,
    cost="A job that was killed trains another model than one that was not.",
    cure="Save and restore the optimizer, the schedule, every random generator and the position in the "
    "data, along with the weights.",
)
def exact_resume(audit: Audit) -> None:
    """Killed between saves and restarted, the command gives an uninterrupted run's result.

    It is killed after an early save and after two late ones in a row, so that not all are at the end of an
    epoch. With five saves or fewer, it is killed after each.
    """
    if why := audit.why_incomparable():
        raise NotRun(why)
    audit.require_resuming()
    last = len(audit.saves)
    is_each = audit.request.thorough or last <= 5
    saves = audit.saves if is_each else [audit.saves[n - 1] for n in sorted({last // 3, last - 2, last - 1})]
    exact = []
    for at, save in enumerate(saves):
        audit.trials.prepare([KillPoint(each.last) for each in saves[at:]])
        if not audit.compare(audit.recorded, audit.restart_after(save)).differences:
            exact.append(save.number)
    if len(saves) < last:
        partial(f"killed after {len(saves)} of {last} saves")
    for save in saves:
        with scenario(f"killed after save {save.number} of {last}"):
            restart = audit.restart_after(save)
            require_exit(restart)
            if save.number not in exact:
                first, cause = causes.of_inexact_resume(audit, save, [n for n in exact if n < last])
                if first:
                    note(first)
                raise Finding(
                    "the result",
                    "an uninterrupted run's",
                    str(audit.compare(audit.recorded, restart)),
                    restart,
                    cause,
                )
