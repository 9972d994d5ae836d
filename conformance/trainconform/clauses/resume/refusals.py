"""Tells an error that was written for the user from an accident, without judging its words."""

import dis
import re
import traceback
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from trainconform.backend import LoaderPlan
from trainconform.harness.verdict import describe

# A worker's error often arrives as the text of its traceback: the last frame's source, and then the error.
_RELAYED = re.compile(r'.*^  File "[^\n]*\n((?:    [^\n]*\n)*)([\w.]+):?(.*)', re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Refusal:
    text: str
    flaw: str
    """Why it tells the user nothing; empty if it does tell."""

    @classmethod
    def of(cls, error: BaseException, plan: LoaderPlan) -> Self:
        traceback.print_exception(error)
        # A KeyError shows the repr of its message.
        message = error.args[0] if len(error.args) == 1 and isinstance(error.args[0], str) else str(error)
        text, is_deliberate = describe(error), _is_from_raise(error.__traceback__)
        if relayed := _RELAYED.match(message):
            source, kind, message = relayed.groups()
            text = " ".join([f"{kind}:" if message.strip() else kind, *message.split()])
            is_deliberate = source.split()[:1] in (["raise"], ["assert"])
        if not re.search(r"[^\W\d]", message):
            return cls(text, "which has no message")
        # Compiled code has no `raise` to show.
        shows_counts = {str(plan.workers), str(plan.saved_workers)} <= set(re.findall(r"\b\d+\b", message))
        return cls(text, "" if is_deliberate or shows_counts else "which no check of the state raised")


def _is_from_raise(frames: TracebackType | None) -> bool:
    """Whether it began at a `raise` or an `assert`, and not at a failed look-up or the like."""
    while frames and frames.tb_next:
        frames = frames.tb_next
    return bool(frames and dis.opname[frames.tb_frame.f_code.co_code[frames.tb_lasti]] == "RAISE_VARARGS")
