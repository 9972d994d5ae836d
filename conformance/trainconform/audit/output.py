"""Whether a run has told its user of a failed write, in its output or a log."""

import errno
import os
from collections.abc import Collection, Sequence

from trainconform.audit.layout import is_text
from trainconform.audit.runs import CommandRun
from trainconform.faults.write_faults import Pattern
from trainconform.harness.notices import news, wording

_LONGEST_LOG = 4 << 20


class Listener:
    def __init__(self, plain: Sequence[CommandRun], pattern: Pattern, saved: Collection[str]) -> None:
        """`saved` has the patterns of the checkpoint's files, which are no logs."""
        self._pattern, self._saved = pattern, saved
        texts = [self._said(run) for run in plain]
        self._usual = "\n".join(texts)
        self._steady = set.intersection(*(set(wording(text).split()) for text in texts))
        self._varying = {
            self._shape(line) for text in texts for other in texts for line in news(text, other).splitlines()
        }

    def notice_in(self, run: CommandRun, error: str) -> str | None:
        """The line that says so, if there is one. None if the command's words vary too much to tell."""
        lines = [line.strip() for line in news(self._said(run), self._usual).splitlines()]
        naming = [line for line in lines if error in line or os.strerror(getattr(errno, error)) in line]
        new = [line for line in lines if self._shape(line) not in self._varying]
        if not naming and not new:
            return None if () in self._varying and lines else ""
        return (naming or new)[0][:200]

    def _shape(self, line: str) -> tuple[str, ...]:
        """Without the words that differ between uninterrupted runs, such as a random name."""
        return tuple(word for word in wording(line).split() if word in self._steady)

    def _said(self, run: CommandRun) -> str:
        logs = [
            entry.content.read(_LONGEST_LOG).decode(errors="replace")
            for name, entry in run.history.end.items()
            if entry.kind == "file" and name not in run.results and self._pattern(name) not in self._saved
            if is_text(entry.content.read(4096))
        ]
        return "\n".join([run.output, *logs])
