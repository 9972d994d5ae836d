"""Watches one child until it replies, dies or falls silent, and then ends it."""

import os
import pickle
import select
import socket
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

from trainconform.backend import Backend
from trainconform.harness import child, link, processes
from trainconform.harness.verdict import Stage
from trainconform.harness.waiting import TICK, Countdown

# Set-up may compile and import, so it gets this many times the patience of an operation under test.
SET_UP_FACTOR = 6
# A child that keeps talking is stopped after this many times the patience.
LIFETIME_FACTOR = 60
_OUTPUT_TAIL_BYTES = 4000
# Of the patience. Smaller refunds would only put off the verdict on a loop that spins.
_LEAST_REFUND = 0.25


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
    child.flush_output()
    with warnings.catch_warnings():
        # Threads that a framework's import started are its adapter's concern: see Backend.fork_safe.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        reader.close()
        control.close()
        child.run_job(job, backend, writer, log)
    try:
        # We keep `writer` open, so the socket is readable only when there is something to read.
        control.send(pid)
        ending = _watch(pid, reader.fileno(), control, job.patience)
    finally:
        processes.end_child(pid)
        reader.close()
        writer.close()
    ending.output = read_tail(log)
    log.unlink(missing_ok=True)
    return ending


def _watch(pid: int, reader: int, control: Connection, patience: float) -> Ending:
    ending = Ending()
    received = bytearray()
    lifetime = Countdown(LIFETIME_FACTOR * patience)
    silence = Countdown(SET_UP_FACTOR * patience)
    exited = False
    refunded: dict[int, float] = {}
    while ending.reply is None:
        ready, _, _ = select.select([reader, control.fileno()], [], [], 0 if exited else TICK)
        if control.fileno() in ready:
            raise EOFError
        if reader in ready:
            received += os.read(reader, 1 << 16)
            for kind, payload in link.take_messages(received):
                ending.absorb(kind, payload)
            silence = Countdown(_allowed_silence(ending.stage, patience))
        elif exited:
            break
        elif (code := _exit_code(pid)) is not None:
            # Go round once more: its last words may have arrived since the select.
            exited, ending.exit_code = True, code
        if silence.expired() and not exited:
            _refund_starvation(silence, pid, refunded)
        overdue = [countdown for countdown in (silence, lifetime) if countdown.expired()]
        if overdue and not exited and ending.reply is None:
            ending.hung_after = overdue[0].seconds
            os.kill(pid, child.DUMP_STACKS)
            time.sleep(2 * TICK)
            break
    return ending


def _refund_starvation(silence: Countdown, pid: int, refunded: dict[int, float]) -> None:
    """On a busy machine, a worker that imports a large framework is slow without being hung."""
    waits = processes.seconds_without_a_core(pid)
    longest = max((wait - refunded.get(each, 0.0) for each, wait in waits.items()), default=0.0)
    if longest > _LEAST_REFUND * silence.seconds:
        silence.refund(longest)
        refunded.update(waits)


def _allowed_silence(stage: Stage, patience: float) -> float:
    return patience + stage.extra_seconds if stage.operation else SET_UP_FACTOR * patience


def _exit_code(pid: int) -> int | None:
    reaped, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if reaped else None


def read_tail(log: Path) -> str:
    """The last whole lines of a log."""
    if not log.exists():
        return ""
    with log.open("rb") as file:
        start = file.seek(max(0, log.stat().st_size - _OUTPUT_TAIL_BYTES))
        text = file.read(_OUTPUT_TAIL_BYTES).decode(errors="replace")
    return (text.partition("\n")[2] if start else text).strip()
