"""Finds the line in a run's output or logs that reports a failed write."""

import errno
import os

from trainconform.audit.checkpoints.layout import is_text
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.runs import CommandRun
from trainconform.harness.notices import news, wording

_MAX_LOG_BYTES = 4 << 20


class ErrorOutput:
    def __init__(self, baseline: Baseline, *restarts: CommandRun) -> None:
        """What the `restarts` say is usual too."""
        self._pattern = baseline.layout.names.pattern
        self._checkpoints = {each for save in baseline.saves for each in save.patterns(baseline.layout)}
        texts = [self._output_and_logs(run) for run in [*baseline.runs, *baseline.recordings[1:]]]
        self._usual = "\n".join([*texts, *map(self._output_and_logs, restarts)])
        self._stable_words = set.intersection(*(set(wording(text).split()) for text in texts))
        self._varying_lines = {
            self._shape(line) for text in texts for other in texts for line in news(text, other).splitlines()
        }

    def find(self, run: CommandRun, error: str) -> str | None:
        """The line, "" if there is none, or None if the command's output varies too much to tell."""
        lines = [line.strip() for line in news(self._output_and_logs(run), self._usual).splitlines()]
        # A store's error is a status and a code, such as "403 AccessDenied".
        words = os.strerror(getattr(errno, error)) if hasattr(errno, error) else error.partition(" ")[2]
        naming = [line for line in lines if error in line or words in line]
        new = [line for line in lines if self._shape(line) not in self._varying_lines]
        if not naming and not new:
            return None if () in self._varying_lines and lines else ""
        return (naming or new)[0][:200]

    def _shape(self, line: str) -> tuple[str, ...]:
        """The line without the words that differ between uninterrupted runs, such as a random name."""
        return tuple(word for word in wording(line).split() if word in self._stable_words)

    def _output_and_logs(self, run: CommandRun) -> str:
        logs = [
            entry.content.read(_MAX_LOG_BYTES).decode(errors="replace")
            for name, entry in (run.history.end | (run.local.left if run.local else {})).items()
            if entry.kind == "file"
            and name not in run.results
            and self._pattern(name) not in self._checkpoints
            if is_text(entry.content.read(4096))
        ]
        return "\n".join([run.output, *logs])
