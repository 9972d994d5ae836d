"""A violation by a command, and the test that a restart has recovered."""

from itertools import groupby

from trainconform.audit.runs import CommandRun
from trainconform.audit.saves import Save
from trainconform.audit.subject import Audit
from trainconform.faults.history import History
from trainconform.harness.verdict import Violation


class Finding(Violation):
    def __init__(self, subject: str, expected: str, actual: str, run: CommandRun, cause: str = "") -> None:
        super().__init__(subject, expected, actual, see_output=run.status != 0)
        self.run = run
        """The one that shows it."""
        self.cause = cause
        self.timeline = ""


def require_exit(restart: CommandRun) -> None:
    if restart.status != 0:
        raise Finding("the restart", "it runs to its end unaided", f"it {restart.ending}", restart)


class Recovery:
    """Judges restarts after something has befallen a save."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self.why_not_compared = audit.why_incomparable()

    def check(self, save: Save, restart: CommandRun) -> None:
        audit = self._audit
        require_exit(restart)
        earlier, progress = audit.restart_before(save), audit.progress(restart)
        due = audit.progress(earlier).number if save.number > 1 else 0
        if progress.number < (min(due, 1) if audit.saves_vary else due):
            expected = f"from save {save.number - 1} or {save.number}"
            raise Finding("where the restart went on", expected, str(progress), restart)
        if self.why_not_compared or not audit.compare(audit.recorded, restart).differences:
            return
        comparison = audit.compare(earlier, restart)
        if not comparison.differences or not audit.compare(audit.restart_after(save), restart).differences:
            return
        if audit.repeats(earlier) and audit.repeats(audit.restart_after(save)):
            expected = f"that of a restart just before or just after save {save.number}"
            raise Finding("the result", expected, str(comparison), restart)
        self.why_not_compared = "two restarts from the same files differ; see audit.exact-resume"


def timeline(save: Save, history: History, unsafe: dict[int, bool]) -> str:
    """The save's operations. `unsafe` has those after which, or inside which, the outcome is known."""
    lines = []
    succeeded = [at for at in range(save.first, save.last + 1) if not history.operations[at].error]
    for text, group in groupby(succeeded, lambda at: str(history.operations[at])):
        indices = list(group)
        outcomes = [unsafe[at] for at in indices if at in unsafe]
        mark = "UNSAFE" if any(outcomes) else "safe" if outcomes else "-"
        lines.append(f"{mark:<6} {text}" + (f" ({len(indices)} calls)" if len(indices) > 1 else ""))
    return "\n".join(lines)
