"""Asks the other ranks where they are. Each answers from its watchdog thread, so a hung rank does too."""

import threading
from typing import Any, NamedTuple

_QUESTION, _ANSWER = 1, 2


class RankStatus(NamedTuple):
    is_waiting: bool
    line: str  # of the user's code
    progress: int  # rises while the rank makes progress
    is_saving: bool
    is_stopping: bool
    seconds_since_signal: float


class StatusExchange:
    def __init__(self, mpi: Any, comm: Any) -> None:
        self._mpi, self._comm = mpi, comm
        self._others = [rank for rank in range(comm.Get_size()) if rank != comm.Get_rank()]
        self._unanswered: set[int] = set()
        self._sends: list[Any] = []
        self._sent, self._received = [0] * comm.Get_size(), 0
        self._lock, self._is_muted = threading.Lock(), False

    def ask(self) -> None:
        """Skip the ranks that have not answered yet, so that no messages pile up for a stopped one."""
        for rank in self._others:
            if rank not in self._unanswered:
                self._unanswered.add(rank)
                self._send(None, rank, _QUESTION)

    def answer(self, rank: int, status: RankStatus) -> None:
        self._send(status, rank, _ANSWER)

    def listen(self) -> tuple[list[int], dict[int, RankStatus]]:
        """Return the ranks that have asked, and the answers that have come."""
        askers, answers, envelope = [], {}, self._mpi.Status()
        with self._lock:
            # A probe may take a message in, and leave it for the next one to find.
            while not self._is_muted and (message := self._probe(envelope) or self._probe(envelope)):
                value, rank = message.recv(), envelope.Get_source()
                self._received += 1
                if envelope.Get_tag() == _QUESTION:
                    askers.append(rank)
                else:
                    answers[rank] = value
        self._unanswered.difference_update(answers)
        return askers, answers

    def mute(self) -> list[int]:
        """Make no more MPI calls from the watchdog. Return how many messages each rank was sent."""
        with self._lock:
            self._is_muted = True
        return self._sent

    def drain(self, total: int) -> None:
        """Receive the rest of this rank's `total` messages. None may be in flight when MPI is finalized."""
        for _ in range(total - self._received):
            self._comm.recv()
        self._mpi.Request.Waitall(self._sends)

    def _probe(self, envelope: Any) -> Any:
        return self._comm.improbe(status=envelope)

    def _send(self, value: RankStatus | None, rank: int, tag: int) -> None:
        with self._lock:
            if not self._is_muted:
                self._sends = [each for each in self._sends if not each.Test()]
                self._sends.append(self._comm.isend(value, rank, tag))
                self._sent[rank] += 1
