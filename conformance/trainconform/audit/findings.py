"""A violation by a command, and the test that a restart has recovered."""

from trainconform.audit.runs import Run
from trainconform.audit.saves import Save
from trainconform.audit.subject import Audit
from trainconform.faults import strace
from trainconform.harness.verdict import Violation


class Finding(Violation):
    def __init__(self, subject: str, expected: str, actual: str, run: Run) -> None:
        super().__init__(subject, expected, actual, see_output=run.status != 0)
        self.run = run
        """The one that shows it."""
        self.cause = ""
        self.timeline = ""


def require_exit(restart: Run) -> None:
    if restart.status != 0:
        raise Finding("the restart", "it runs to its end unaided", f"it {restart.ending}", restart)


class Recovery:
    """Judges restarts after something has befallen a save."""

    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self.why_not_compared = "two plain runs differ; see audit.repeatable" * bool(
            audit.repetition.differences
        )

    def check(self, save: Save, restart: Run) -> None:
        audit = self._audit
        require_exit(restart)
        earlier = audit.before(save)
        if audit.progress(restart) < audit.progress(earlier) and not self._began_alike(save, restart):
            raise Finding(
                "where the restart went on",
                f"from save {save.number - 1} or {save.number}",
                describe_progress(audit, restart),
                restart,
            )
        if self.why_not_compared or not audit.compared(audit.recorded, restart).differences:
            return
        comparison = audit.compared(earlier, restart)
        if not comparison.differences or not audit.compared(audit.after(save), restart).differences:
            return
        if audit.repeats(earlier):
            expected = f"that of a restart just before or just after save {save.number}"
            raise Finding("the result", expected, str(comparison), restart)
        self.why_not_compared = "two restarts from the same files differ; see audit.exact-resume"

    def _began_alike(self, save: Save, restart: Run) -> bool:
        """A command that saves by the clock may make more saves from the very same checkpoint."""
        audit = self._audit

        def contents(run: Run) -> set[str]:
            return {entry.digest for entry in audit.loaded_by(run).values()}

        if not audit.progress(restart) or not contents(restart) or strace.why_unavailable():
            return False
        return any(contents(restart) == contents(beside(save)) for beside in (audit.before, audit.after))


def describe_progress(audit: Audit, restart: Run) -> str:
    if progress := audit.progress(restart):
        return f"from save {progress}"
    made = audit.layout.count_saves(restart)
    return f"from the start: it made {made} saves, and a plain run {len(audit.saves)}"
