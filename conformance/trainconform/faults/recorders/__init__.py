"""Turns a run into a history, pausing it at each file operation with strace or a Python audit hook."""

from pathlib import Path

from trainconform.faults import strace
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.hook_recorder import HookRecorder
from trainconform.faults.recorders.intercepting_recorder import InterceptingRecorder
from trainconform.faults.recorders.strace_recorder import StraceRecorder
from trainconform.faults.write_faults import InterceptedSync

Recorder = StraceRecorder | HookRecorder


def new_recorder(writer: HistoryWriter, scratch: Path, watch_mmap: bool = True) -> Recorder:
    """Use strace if it works here. `watch_mmap=False` is faster, but misses stores to memory maps."""
    writer.history.partial = strace.why_unavailable()
    if writer.history.partial:
        return HookRecorder(writer, scratch)
    if isinstance(writer.fault, InterceptedSync):
        return InterceptingRecorder(writer, scratch, watch_mmap, writer.fault)
    return StraceRecorder(writer, scratch, watch_mmap)
