"""Says which run is going on, and keeps the estimate of the time left current."""

import time
from collections.abc import Callable, Sequence

_HEARTBEAT_SECONDS = 10
_HINT_SECONDS = 30
_TYPICAL_RUNS = {
    "audit.resumes": 4,
    "audit.exact-resume": 2,
    "audit.kill-during-save": 10,
    "audit.write-error": 10,
    "audit.damaged-newest": 2,
    "audit.power-cut": 4,
    "audit.sync-error": 4,
    "audit.keeps-history": 2,
    "audit.sigterm": 2,
}


class Progress:
    def __init__(self, show: Callable[[str], None], has_limit: bool) -> None:
        self._show, self._has_limit = show, has_limit
        self._runs = self._runs_before_clause = 0
        self._expected: list[int] = []
        """The runs that the current clause and each later one should take."""
        self._pace = 0.0
        """The seconds that recent runs took, each."""
        self._batch = 0
        self._began = self._shown = time.monotonic()

    def expect(self, clause_ids: Sequence[str], seconds_per_run: float, extra_kill_points: int) -> str:
        """Set the clauses that are to run, and describe the estimate."""
        extra = {"audit.kill-during-save": extra_kill_points}
        self._expected = [_TYPICAL_RUNS.get(each, 0) + extra.get(each, 0) for each in clause_ids]
        self._runs_before_clause, self._pace, self._batch = self._runs, seconds_per_run, 0
        return f"about {sum(self._expected)} more runs, or {sum(self._expected) * self._pace:.0f} s"

    def clause_finished(self) -> None:
        del self._expected[:1]
        self._runs_before_clause = self._runs

    def starting(self, runs: Sequence[str]) -> None:
        now = time.monotonic()
        if self._batch:
            self._pace += ((now - self._began) / self._batch - self._pace) / 4
        self._began, self._shown, self._batch = now, now, len(runs)
        for what in runs:
            self._runs += 1
            self._show(f"run {self._runs}{self._estimate()}: {what}")

    def waiting(self) -> None:
        now = time.monotonic()
        if now - self._shown >= _HEARTBEAT_SECONDS:
            self._shown, seconds = now, now - self._began
            is_long = self._runs == 1 and seconds >= _HINT_SECONDS and not self._has_limit
            hint = "; --saves 4 would end each run after four saves" if is_long else ""
            self._show(f"run {self._runs} has taken {seconds:.0f} s so far{hint}")

    def _estimate(self) -> str:
        if not self._expected:
            return ""
        made = self._runs - self._runs_before_clause
        # A clause that needs more runs than most tends to need many more.
        left = max(self._expected[0] - made, made // 4) + sum(self._expected[1:])
        return f" of about {self._runs + left}, {(left + 1) * self._pace:.0f} s left"
