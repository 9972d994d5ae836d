"""Watches one child until it replies, dies or falls silent, and then ends it."""

import os
import pickle
import select
import socket
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from trainconform.backend import Backend
from trainconform.harness import child, link, processes
from trainconform.harness.verdict import Stage
from trainconform.harness.waiting import TICK, Deadline

# Set-up may compile and import, so it gets this many times the hang timeout.
SET_UP_FACTOR = 6
# A child that keeps talking is stopped after this many times the hang timeout.
LIFETIME_FACTOR = 60
_OUTPUT_TAIL_BYTES = 4000


@dataclass
class Ending:
    """All that is known of a finished child. Replies and events are still pickled."""

    reply: bytes | None = None
    events: list[bytes] = field(default_factory=list)
    stage: Stage = field(default_factory=Stage)
    hung_after: float | None = None
    exit_code: int = 0
    output: str = ""

    def absorb(self, kind: int, payload: bytes) -> None:
        if kind == link.MessageKind.STAGE:
            self.stage = pickle.loads(payload)
        elif kind == link.MessageKind.EVENT:
            self.events.append(payload)
        elif kind == link.MessageKind.REPLY:
            self.reply = payload


def supervise(job: child.Job, backend: Callable[[], Backend], control: Connection, log: Path) -> Ending:
    """Run the job. Raises EOFError, with the child gone, if the suite hangs up meanwhile."""
    reader, writer = socket.socketpair()

    def run() -> None:
        reader.close()
        control.close()
        child.run_job(job, backend, writer, log)

    process = processes.Fork(run)
    # We keep `writer` open, so the socket is readable only when there is something to read.
    with reader, writer, processes.readable_at_exit(process.pid) as exited:
        try:
            control.send(process.pid)
            ending = _watch(process, reader.fileno(), exited, control, job.hang_timeout)
        finally:
            # On Linux its orphans become ours. Elsewhere only its group can find them.
            if sys.platform != "linux":
                processes.kill_group(process.pid)
            process.kill()
    ending.output = read_tail(log)
    log.unlink(missing_ok=True)
    return ending


def allowed_silence(stage: Stage, hang_timeout: float) -> Deadline:
    """When a child or a rank that says nothing more counts as hung."""
    return Deadline(hang_timeout + stage.extra_seconds if stage.operation else SET_UP_FACTOR * hang_timeout)


def _watch(
    process: processes.Fork, reader: int, exited: list[int], control: Connection, hang_timeout: float
) -> Ending:
    ending = Ending()
    received = bytearray()
    lifetime = Deadline(LIFETIME_FACTOR * hang_timeout)
    silence = allowed_silence(ending.stage, hang_timeout)
    while ending.reply is None:
        # Looked at first, so that last words are read before a death is judged.
        status = process.poll()
        ready, _, _ = select.select(
            [reader, control.fileno(), *exited], [], [], TICK if status is None else 0
        )
        if control.fileno() in ready:
            raise EOFError
        if reader in ready:
            received += os.read(reader, 1 << 16)
            for kind, payload in link.take_messages(received):
                ending.absorb(kind, payload)
            silence = allowed_silence(ending.stage, hang_timeout)
        elif status is not None:
            ending.exit_code = status
            break
        overdue = [deadline for deadline in (silence, lifetime) if deadline.expired()]
        if overdue and ending.reply is None and process.poll() is None:
            ending.hung_after = overdue[0].seconds
            os.kill(process.pid, child.DUMP_STACKS)
            time.sleep(2 * TICK)
            break
    return ending


def read_tail(log: Path) -> str:
    """The last whole lines of a log."""
    if not (log.exists() and (size := log.stat().st_size)):
        return ""
    with log.open("rb") as file:
        start = file.seek(max(0, size - _OUTPUT_TAIL_BYTES))
        text = file.read(_OUTPUT_TAIL_BYTES).decode(errors="replace")
    return (text.partition("\n")[2] if start else text).strip()
