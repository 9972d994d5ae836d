"""Turns a run into a history, holding it at each file operation: through strace, or a hook in Python."""

from pathlib import Path

from trainconform.faults import strace
from trainconform.faults.recorders.journal import Journal
from trainconform.faults.recorders.python_hook import HookRecorder
from trainconform.faults.recorders.tracer import StraceRecorder

Recorder = StraceRecorder | HookRecorder


def new_recorder(journal: Journal, scratch: Path, maps: bool = True) -> Recorder:
    """The best that this machine has. Without `maps`, which cost time, it ignores memory maps."""
    journal.history.partial = strace.why_unavailable()
    return (
        HookRecorder(journal, scratch) if journal.history.partial else StraceRecorder(journal, scratch, maps)
    )
