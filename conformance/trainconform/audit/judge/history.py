"""Does a restart keep the log whole?"""

from collections.abc import Iterator
from dataclasses import dataclass

from trainconform.audit.checkpoints.logs import Log, Series, by_shape, completed, find_logs, growing_files
from trainconform.audit.checkpoints.rows import Row, can_read
from trainconform.audit.checkpoints.tensorboard import is_event_file
from trainconform.audit.inject.between_saves import is_exact, restarts_that_train
from trainconform.audit.inject.injector import Injector
from trainconform.audit.judge.preconditions import require_resuming
from trainconform.audit.judge.violations import SOURCE, AuditViolation
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.record.usage_errors import short_list
from trainconform.audit.runs import CommandRun
from trainconform.backend import NotRun, Unsupported
from trainconform.clause import Level, clause
from trainconform.faults.history import Kind
from trainconform.harness.verdict import note, partial, scenario

_REWRITES = (Kind.CREATE, Kind.RENAME)
_TRIM = (
    "Flush the log before each save, and store its size in the checkpoint. At startup, truncate it to that "
    "size and open it to append."
)
_PURGE = (
    "Flush the writer before each save. On a restart, give it `purge_step=`, the first step to be logged."
)


@clause(
    "audit.keeps-history",
    Level.STRICT,
    source=SOURCE,
    cost="The loss curve has holes or runs backwards, and whatever reads the log is misled.",
    cure=_TRIM,
)
def keeps_history(injector: Injector) -> None:
    """A log that grows during the run loses and repeats no row across a restart.

    A log is text, CSV, JSON, JSON Lines or a TensorBoard event file, and may continue in a new file. A row is
    a line that recurs with other numbers, and is known by its step or epoch; banners and messages are not
    rows. The command is killed just after a save, and just after the last row before one.
    """
    require_resuming(injector)
    baseline = injector.baseline
    logs = list(find_logs(baseline.history, baseline.first.history, baseline.layout, baseline.saves))
    unread = _binary_logs(baseline)
    unsteady = [log.names[0] for log in logs if not log.series]
    reasons = [f"{name} grows like a log, but its format is unknown" for name in unread]
    reasons += [f"the rows of {name} differ between uninterrupted runs" for name in unsteady]
    reasons += [
        f"{name} may be a log, but is empty when --saves ends the run" for name in _unflushed(baseline)
    ]
    if not (logs := [log for log in logs if log.series]):
        raise NotRun(reasons[0]) if reasons else Unsupported("the command writes no log that grows")
    undecided = ""
    for where, restart in _restarts(injector, logs):
        if restart.status != 0:
            undecided = f"{where}, the restart {restart.ending}; see audit.exact-resume"
            continue
        with scenario(where):
            for log in logs:
                undecided = _check(injector, log, restart) or undecided
    if undecided:
        raise NotRun(undecided)
    note(f"logs checked: {short_list([name for log in logs for name in log.names])}")
    for reason in reasons:
        partial(reason)


def _unflushed(baseline: Baseline) -> list[str]:
    early, end = baseline.history.state_after(baseline.saves[0].first - 1), baseline.history.end
    empty = [name for name in early if name in end and end[name].kind == "file" and not end[name].size]
    return empty if baseline.recorded.is_cut else []


def _binary_logs(baseline: Baseline) -> list[str]:
    """Files that are only appended to. A database, or a checkpoint that is written again, is not."""
    end = baseline.history.end
    return [
        name
        for name, states in growing_files(baseline.history, baseline.layout, baseline.saves).items()
        if not can_read(end[name].content)
        and (first := states[0][name]).node == end[name].node
        and end[name].content.starts_with(first.content)
    ]


def _restarts(injector: Injector, logs: list[Log]) -> Iterator[tuple[str, CommandRun]]:
    baseline, history = injector.baseline, injector.baseline.history
    saves, names = baseline.saves, {name for log in logs for name in log.names}
    for save, restart in restarts_that_train(injector):
        where = f"killed after save {save.number} of {len(saves)}"
        if any(names & x.changes.keys() for x in history.operations[completed(save) + 1 : save.last + 1]):
            yield where, injector.restart(history.state_after(completed(save)), what=f"a restart, {where}")
        else:
            yield where, restart
    covered: set[str] = set()
    # The last save comes last, since no training follows it.
    for save in [*reversed(saves[1:-1]), saves[-1]]:
        begins = min(each.version.first_op for each in save.files if each.name not in names)
        between = range(completed(saves[save.number - 2]) + 1, begins)
        written = {name: at for at in between for name in names & history.operations[at].changes.keys()}
        if written.keys() - covered:
            covered |= set() if injector.plan.thorough else written.keys()
            state = history.state_after(max(written.values()))
            yield (
                f"killed after the last row before save {save.number} of {len(saves)}",
                injector.restart(state, what="a restart with rows that no save covers"),
            )


@dataclass
class _Finding:
    series: Series
    lost: list[Row]
    repeated: list[Row]
    at_kill: list[Row]


def _check(injector: Injector, log: Log, restart: CommandRun) -> str:
    """Return why the restart gives no verdict, or "" for a pass."""
    baseline, start, end = injector.baseline, restart.history.start, restart.history.end
    pattern, usual = baseline.layout.names.pattern, baseline.history.end

    rows = log.by_series
    names = [name for name in end if pattern(name) == log.pattern]
    actual, at_kill = rows(end, names), rows(start, [name for name in start if pattern(name) == log.pattern])
    # A new file may begin with a copy of the history, and the old one may have been moved aside.
    rewritten = rows(end, [name for name in names if start.get(name) != end[name]])
    patterns = set(map(pattern, usual))
    elsewhere = rows(end, [name for name in end if pattern(name) not in patterns])
    findings = []
    for shape, usual_series in log.series.items():
        series = usual_series.fitted_to(actual[shape])
        if restart.is_cut and series.without(actual[shape], at_kill[shape]):
            # When --saves ended the run, its last rows may still have been in a buffer.
            series = series.up_to(actual[shape])
        lost, repeated = series.compare(actual[shape])
        lost = series.without(lost, elsewhere[shape])
        is_copied = not any(usual_series.fitted_to(rewritten[shape]).compare(rewritten[shape]))
        is_banner = log.is_buffered and not lost and len(repeated) == len(series.rows)
        if (lost or repeated) and not is_copied and not is_banner:
            findings.append(_Finding(series, lost, repeated, at_kill[shape]))
    if not findings:
        return ""
    if not is_exact(injector, restart):
        certain = [each for each in findings if _is_certain(baseline, each, actual, restart)]
        if not certain:
            return (
                f"after a restart {log.names[0]} {_describe(findings[0])}, but that may only be because it "
                "trained differently; see audit.exact-resume"
            )
        findings = certain
    finding = max(findings, key=lambda each: len(each.lost) + len(each.repeated))
    expected = "each row of an uninterrupted run, once"
    violation = AuditViolation(log.names[0], expected, f"it {_describe(finding)}", restart)
    violation.cause, violation.fix = _cause_and_fix(baseline, log, finding, restart)
    raise violation


def _is_certain(baseline: Baseline, finding: _Finding, actual: dict[str, list[Row]], run: CommandRun) -> bool:
    """Other weights can end a run early, or change a line like "new best", but only after the restart."""
    series = finding.series
    if series.counters == [()]:
        made = len(baseline.layout.main_files(run.history))
        is_as_long = made == len(baseline.saves) - baseline.resume_point(run).save
        return is_as_long and len(series.rows) >= len(baseline.saves)
    if finding.repeated or _wiped(finding):
        return True
    # Rows are missing between the last that was on disk and the first that the restart wrote.
    new = series.without(actual[series.rows[0].shape], finding.at_kill)
    keys = [series.key(row) for row in series.rows]
    if not new or series.key(new[0]) not in keys:
        return False
    is_regular = len(series.rows) >= len(baseline.saves)
    return is_regular and keys.index(series.key(finding.lost[0])) < keys.index(series.key(new[0]))


def _wiped(finding: _Finding) -> bool:
    """Whether a lost row was on disk at the kill."""
    on_disk = len(finding.lost) - len(finding.series.without(finding.lost, finding.at_kill))
    return on_disk > 0


def _describe(finding: _Finding) -> str:
    total = len(finding.series.rows)
    return "; it ".join(
        f"{verb} {len(rows)} of {total} rows, {'such as ' * (len(rows) > 1)}`{rows[0].text[:120]}`"
        for verb, rows in (("lacks", finding.lost), ("repeats", finding.repeated))
        if rows
    )


def _cause_and_fix(baseline: Baseline, log: Log, finding: _Finding, restart: CommandRun) -> tuple[str, str]:
    pattern, start, end = baseline.layout.names.pattern, restart.history.start, restart.history.end
    names = [name for name in start if pattern(name) == log.pattern and start[name].kind == "file"]
    cut = [x for x in names if x not in end or not end[x].content.starts_with(start[x].content)]
    trim = _PURGE if is_event_file(baseline.history.end[log.names[0]].content.read(64)) else _TRIM
    if finding.lost and _wiped(finding) and cut:
        operation = next(each for each in restart.history.operations if cut[0] in each.replaced)
        if sum(log.names[0] in x.replaced and x.kind in _REWRITES for x in baseline.history.operations) > 1:
            fix = "Keep the rows in the checkpoint and restore them, so that the log is rewritten with them."
        else:
            fix = f"Do not start the log afresh on a restart. {trim}"
        return f"the restart drops the rows that were on disk, with `{operation}`", fix
    resumed = baseline.resume_point(restart).save
    if finding.lost and not finding.repeated and not _wiped(finding):
        missing = finding.series.without(finding.series.rows, finding.at_kill)
        if finding.lost[0] == missing[0] and len(finding.lost) < len(missing):
            return (
                f"the lost rows were not on disk yet when save {resumed} was complete, and the restart "
                "begins after them",
                f"Write a step's rows before its save. {trim}",
            )
    if finding.repeated and not finding.lost and resumed:
        state = baseline.history.state_after(completed(baseline.saves[resumed - 1]))
        saved = by_shape(log.rows_in(state, [name for name in log.names if name in state]))
        if len(finding.at_kill) - len(saved[finding.repeated[0].shape]) == len(finding.repeated):
            cause = f"the rows written after save {resumed} stay, and the restart writes them again"
            return cause, trim
    return "", ""
