"""Does a user's own command survive a kill in the middle of a save?"""

from trainconform.audit import causes
from trainconform.audit.findings import Finding, Recovery, describe_progress
from trainconform.audit.mishaps import Cue, FullDisk
from trainconform.audit.points import Point, middles_of, most_telling, points_of, saves_to_sweep, timeline
from trainconform.audit.running import Order
from trainconform.audit.saves import Save
from trainconform.audit.states import key_of
from trainconform.audit.subject import Audit
from trainconform.backend import NotRun
from trainconform.clauses.audit import SOURCE
from trainconform.clauses.definition import Level, clause
from trainconform.faults import strace
from trainconform.harness.verdict import note, scenario

_MOST_POINTS = 12


@clause(
    "audit.kill-during-save",
    Level.CORE,
    source=SOURCE,
    cost="A kill at the wrong moment leaves a job that cannot start, starts over, or goes on from a mixed "
    "state.",
    cure="Write the whole state to one temporary file or folder that a restart ignores, rename it into "
    "place, and only then delete the old one.",
)
def kill_during_save(audit: Audit) -> None:
    """Killed at any file operation of a save, or mid-write, the command restarts unaided, loses no finished
    save, and ends as it would after a kill between saves.

    It is restarted from each distinct state that a save passes through. By default that is one save of each
    shape, at up to 12 points, with each file empty, half written and whole; and the middle of the first
    save.
    """
    audit.require_resuming()
    recovery, chosen = Recovery(audit), chosen_points(audit)
    tried, every = 0, sum(len(points_of(save, audit.recorded)) for save in audit.saves)
    try:
        for number, points in chosen.items():
            tried += len(points)
            _sweep(audit, audit.saves[number - 1], points, recovery)
        if strace.why_unavailable():
            _kill_native_write(audit, audit.saves[max(chosen) - 1], recovery)
    finally:
        rest = "; --thorough tries the rest" if tried < every and not audit.request.thorough else ""
        note(f"kill points tried: {tried} of {every}{rest}")
    if recovery.why_not_compared:
        raise NotRun(f"each restart went on, but its end cannot be judged: {recovery.why_not_compared}")


def chosen_points(audit: Audit) -> dict[int, list[Point]]:
    """By the save's number."""
    run, saves = audit.recorded, audit.saves
    if audit.request.thorough:
        return {save.number: points_of(save, run) for save in [*saves[1:], saves[0]]}
    first = middles_of(saves[0], run).get(saves[0].main.name)
    ranked = [
        (rank * (order + 1), save.number, point)
        for order, save in enumerate(saves_to_sweep(saves, run, audit.layout.names))
        for rank, point in enumerate(most_telling(save, run), order)
    ]
    chosen: dict[int, list[Point]] = {}
    for _, number, point in sorted(ranked, key=lambda each: each[0])[: _MOST_POINTS - bool(first)]:
        chosen.setdefault(number, []).append(point)
    return chosen | ({1: [first]} if first else {})


def _sweep(audit: Audit, save: Save, points: list[Point], recovery: Recovery) -> None:
    """It goes on after a failure, to find the whole unsafe window."""
    run = audit.recorded
    audit.trials.prepare(points)
    failures: dict[Point, Finding] = {}
    for point in sorted(points, key=lambda point: point.order):
        try:
            with scenario(f"killed in save {save.number} of {len(audit.saves)}, {point.where_in(run)}"):
                _try(audit, save, point, recovery)
        except Finding as failure:
            failures[point] = failure
            if failure.run.status is None:
                points = [each for each in points if each.order <= point.order]
                break
    if failures:
        point, finding = next(iter(failures.items()))
        outcomes = {key_of(each.state_in(run)): each in failures for each in points}
        states = {at: key_of(run.state_after(at)) for at in range(save.first, save.last + 1)}
        unsafe = {at: outcomes[key] for at, key in states.items() if key in outcomes}
        unsafe |= {each.index: True for each in failures}
        finding.timeline = timeline(save, run, {each.index: False for each in points} | unsafe)
        finding.cause = finding.cause or causes.of_unsafe_point(audit, save, point)
        raise finding


def _try(audit: Audit, save: Save, point: Point, recovery: Recovery) -> None:
    state = point.state_in(audit.recorded)
    restart = audit.trials.restart(state)
    if save.number == 1 and restart.status != 0:
        # Nobody would ask to resume before the first checkpoint.
        restart = audit.trials.restart(state, resume=False)
    recovery.check(save, restart)
    if key_of(state) == key_of(audit.recorded.state_after(save.last)) and not audit.saves_vary:
        is_passed_over = not any(
            each.version.name_at(save.last) in restart.read for each in audit.essential(save)
        )
        has_gained = audit.progress(restart) > audit.progress(audit.before(save))
        if is_passed_over and not has_gained and not strace.why_unavailable():
            actual = describe_progress(audit, restart)
            finding = Finding(
                "where the restart went on", f"from save {save.number}, which was whole", actual, restart
            )
            finding.cause = (
                f"it took {', '.join(sorted(restart.read)) or 'nothing'} for the newest checkpoint"
            )
            raise finding


def _kill_native_write(audit: Audit, save: Save, recovery: Recovery) -> None:
    """Without strace, a native writer's states are not seen. A limit on file size stops it half way."""
    largest = audit.essential(save)[0]
    if save.number == 1 or largest.name in middles_of(save, audit.recorded):
        return
    cue = Cue.at(audit.saves[save.number - 2].last, audit.recorded.operations, audit.layout.names)
    killed = audit.trials.run(
        Order({}, audit.trials.seconds, record=True, mishap=FullDisk(cue, largest.size // 2, True))
    )
    if killed.status == 0:
        note(f"no kill could be landed inside the write of {largest.name}")
        return
    with scenario(
        f"killed in save {save.number}, inside `write {largest.name}`, at byte {largest.size // 2:,}"
    ):
        recovery.check(save, audit.trials.restart(killed.end))
