"""A benchmark's settings, checked before anything starts."""

import math
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from trainconform.errors import UsageError, did_you_mean
from trainconform.inputs import MIB
from trainconform.report.figures import KINDS

DEFAULT_SIZE, DEFAULT_MTBF, DEFAULT_ROUNDS = "512MiB", "24h", 5
_BYTES = {"MB": 10**6, "GB": 10**9, "MiB": MIB, "GiB": 2**30}
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_ROUNDS = range(3, 101)


@dataclass(frozen=True)
class Settings:
    backend: str
    size: int
    folder: Path
    rounds: int
    mtbf: float
    names: Sequence[str]
    """The measurements to report."""
    patience: float

    @classmethod
    def checked(
        cls,
        backend: str,
        size: str = DEFAULT_SIZE,
        folder: Path = Path(),
        rounds: int = DEFAULT_ROUNDS,
        mtbf: str = DEFAULT_MTBF,
        select: Sequence[str] = (),
        patience: float | None = None,
    ) -> "Settings":
        if sys.platform != "linux":
            raise UsageError("bench needs Linux, whose /proc shows a job's memory and open files")
        state = round(_quantity("--size", size, _BYTES, DEFAULT_SIZE))
        if state < MIB:
            raise UsageError(f"--size must be at least 1MiB; found {size!r}")
        if rounds not in _ROUNDS:
            raise UsageError(f"--rounds must be from {_ROUNDS[0]} to {_ROUNDS[-1]}; found {rounds}")
        if patience is not None and not 0 < patience < math.inf:
            raise UsageError(f"--patience must be a number of seconds above 0; found {patience}")
        if not folder.is_dir():
            raise UsageError(f"--dir must name a folder that exists; found {str(folder)!r}")
        # Enough for a disk that writes 10 MB a second.
        patience = patience or 60 + round(state / 1e7)
        seconds = _quantity("--mtbf", mtbf, _SECONDS, DEFAULT_MTBF)
        return cls(backend, state, folder.resolve(), rounds, seconds, _selected(select), patience)


def _quantity(flag: str, text: str, units: Mapping[str, int], example: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?(\w+)", text)
    scale = match and {unit.lower(): each for unit, each in units.items()}.get(match[2].lower())
    if not (match and scale and float(match[1])):
        raise UsageError(
            f"{flag} must be a number above 0 with one of the units {', '.join(units)}, "
            f"such as {example}; found {text!r}"
        )
    return float(match[1]) * scale


def _selected(globs: Sequence[str]) -> list[str]:
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in KINDS):
            raise UsageError(
                f"no measurement matches {glob!r}.{did_you_mean(glob, KINDS)} They are {', '.join(KINDS)}."
            )
    return [name for name in KINDS if not globs or any(fnmatchcase(name, glob) for glob in globs)]
