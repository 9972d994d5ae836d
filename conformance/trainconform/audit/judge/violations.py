"""A violation found by an audit, and the check that a restart has recovered."""

from enum import Enum
from itertools import groupby

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.checkpoints.shards import on_rank
from trainconform.audit.inject.injector import Injector
from trainconform.audit.runs import CommandRun
from trainconform.faults.history import History
from trainconform.harness.verdict import Violation

SOURCE = "this suite's resume and crash clauses"


class AuditViolation(Violation):
    """`run` is the run that shows it."""

    def __init__(self, subject: str, expected: str, actual: str, run: CommandRun, cause: str = "") -> None:
        super().__init__(subject, expected, actual, see_output=run.status != 0)
        self.run, self.cause, self.fix, self.timeline = run, cause, "", ""
        self.flaw: Enum | None = None
        """The kind of fault for which `fix` was chosen."""


def require_finished(restart: CommandRun) -> None:
    if restart.status != 0:
        raise AuditViolation(
            "the restart", "it finishes with no manual repair", f"it {restart.ending}", restart
        )


class RecoveryCheck:
    """Checks restarts after a fault in a save: each must finish, lose no save and give the right result."""

    def __init__(self, injector: Injector) -> None:
        self._injector = injector
        self.why_not_compared = injector.baseline.why_incomparable()

    def check_from(self, save: Save, restart: CommandRun) -> None:
        """For a fault in that save or in a later one, as when saves overlap."""
        require_finished(restart)
        baseline = self._injector.baseline
        self.check(baseline.saves[max(save.number, baseline.resume_point(restart).save) - 1], restart)

    def check(self, save: Save, restart: CommandRun) -> None:
        injector, baseline = self._injector, self._injector.baseline
        require_finished(restart)
        before, resumed = injector.restart_before(save), baseline.resume_point(restart)
        minimum = baseline.resume_point(before).save if save.number > 1 else 0
        if resumed.save < (min(minimum, 1) if baseline.saves_vary else minimum):
            expected = f"from save {save.number - 1} or {save.number}"
            raise AuditViolation("where the restart resumed", expected, str(resumed), restart)
        if self.why_not_compared or not baseline.compare(baseline.recorded, restart).differences:
            return
        comparison = baseline.compare(before, restart)
        if not (
            comparison.differences and baseline.compare(injector.restart_after(save), restart).differences
        ):
            return
        if injector.is_repeatable(before) and injector.is_repeatable(injector.restart_after(save)):
            expected = f"that of a restart just before or just after save {save.number}"
            raise AuditViolation("the result", expected, str(comparison), restart)
        self.why_not_compared = "two restarts from the same files differ; see audit.exact-resume"


def timeline(save: Save, history: History, unsafe: dict[int, bool]) -> str:
    """List the save's operations. `unsafe` says, by index, whether a kill in or after one is unsafe."""
    lines = []
    succeeded = [at for at in range(save.first, save.last + 1) if not history.operations[at].error]
    texts = {at: f"{history.operations[at]}{on_rank(history.operations[at])}" for at in succeeded}
    for text, group in groupby(succeeded, texts.__getitem__):
        indices = list(group)
        outcomes = [unsafe[at] for at in indices if at in unsafe]
        mark = "UNSAFE" if any(outcomes) else "safe" if outcomes else "-"
        lines.append(f"{mark:<6} {text}" + (f" ({len(indices)} calls)" if len(indices) > 1 else ""))
    return "\n".join(lines)
