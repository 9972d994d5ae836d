"""What a run was asked to do, as plain data that can travel to pytest's workers."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainconform.clauses import CLAUSES, RUN_CLAUSES
from trainconform.errors import UsageError
from trainconform.harness.waiting import DEFAULT_HANG_TIMEOUT
from trainconform.shell import command_line
from trainconform.spec import select_clauses
from trainconform.stores import KINDS

DEVICES = ("cpu", "cuda")
_STREAMS = ("/dev/stdin", "/dev/fd/", "/proc/")


@dataclass(frozen=True)
class Settings:
    backend: str
    clauses: Sequence[str]
    device: str
    known: str | None
    patience: float
    require_all: bool = False
    store: str = ""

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
        store: str | None = None,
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
        if store is not None and str(store).lower() not in KINDS:
            raise UsageError(f"unknown store {store!r}; the stores are {', '.join(KINDS)}")
        store = store.lower() if store else ""
        among = RUN_CLAUSES if store else CLAUSES
        clauses = [clause.id for clause in select_clauses(_as_list(select), _as_list(level), among)]
        known_path = None if known is None else str(Path(known).absolute())
        device = device.lower()
        patience = patience or DEFAULT_HANG_TIMEOUT[device]
        return cls(backend, clauses, device, known_path, patience, require_all, store)

    def rerun_command(self, clause_id: str) -> str:
        words = ["trainconform", "run", self.backend, "--select", clause_id]
        if self.store:
            words += ["--store", self.store]
        if self.device != "cpu":
            words += ["--device", self.device]
        # Or the rerun would end at an excused violation, before the new one. A pipe cannot be read again.
        if self.known and (known := Path(self.known)).is_file() and not self.known.startswith(_STREAMS):
            # A relative path works in a colleague's checkout too.
            inside = known.is_relative_to(here := Path.cwd())
            words.append(f"--known={known.relative_to(here) if inside else known}")
        if self.patience != DEFAULT_HANG_TIMEOUT[self.device]:
            words += ["--patience", f"{self.patience:g}"]
        return command_line(words)


def _as_list(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
