"""What a run was asked to do, as plain data that can travel to pytest's workers."""

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainconform.errors import UsageError
from trainconform.harness.waiting import DEFAULT_HANG_TIMEOUT
from trainconform.spec import select_clauses

DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Settings:
    backend: str
    clauses: Sequence[str]
    device: str
    known: str | None
    patience: float
    require_all: bool = False

    @classmethod
    def checked(
        cls,
        backend: str,
        select: str | Sequence[str] = (),
        level: str | Sequence[str] = (),
        device: str = "cpu",
        known: str | Path | None = None,
        patience: float | None = None,
        require_all: bool = False,
    ) -> "Settings":
        if not hasattr(os, "fork"):
            raise UsageError("the suite needs fork() to isolate adapters; on Windows, run it in WSL")
        if not isinstance(backend, str):
            raise UsageError(
                f'name the backend in a string, such as "package.module:Class"; found {backend!r}'
            )
        if device.lower() not in DEVICES:
            raise UsageError(f"unknown device {device!r}; the devices are {', '.join(DEVICES)}")
        if patience is not None and not 0 < patience < math.inf:
            raise UsageError(f"--patience must be a number of seconds above 0; found {patience}")
        clauses = [clause.id for clause in select_clauses(_as_list(select), _as_list(level))]
        known_path = None if known is None else str(Path(known).absolute())
        device = device.lower()
        return cls(
            backend, clauses, device, known_path, patience or DEFAULT_HANG_TIMEOUT[device], require_all
        )

    def rerun_command(self, clause_id: str) -> str:
        words = ["trainconform", "run", self.backend, "--select", clause_id]
        if self.device != "cpu":
            words += ["--device", self.device]
        if self.known:
            # Or the rerun would end at an excused violation, before the new one.
            words += ["--known", self.known]
        if self.patience != DEFAULT_HANG_TIMEOUT[self.device]:
            words += ["--patience", f"{self.patience:g}"]
        return shlex.join(words)


def _as_list(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
