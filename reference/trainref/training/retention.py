"""Which snapshots to keep: the newest few, and the best."""

import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainref.training.reporter import as_number


@dataclass(frozen=True)
class Retention:
    max_size: int
    keep_best: str | None
    mode: str

    def __post_init__(self) -> None:
        size: Any = self.max_size
        is_integer = isinstance(size, numbers.Integral) and not isinstance(size, bool)
        if not is_integer or (size < 1 and size != -1):
            raise ValueError(f"max_size must be an integer of at least 1, or -1 to keep all, found {size!r}")
        if self.keep_best is not None and not isinstance(self.keep_best, str):
            raise TypeError(f"keep_best must be the name of a reported value, found {self.keep_best!r}")
        if self.mode not in ("min", "max"):
            raise ValueError(f"mode must be 'min' or 'max', found {self.mode!r}")

    @property
    def keeps_all(self) -> bool:
        return self.max_size == -1

    def score(self, state: Mapping[str, Any]) -> float | None:
        """Lower is better. None if the value was not reported at the snapshot's step, or was NaN."""
        return self.score_of(state.get("trainer", {}).get("observation", {}))

    def score_of(self, observation: Mapping[Any, Any]) -> float | None:
        value = as_number(observation.get(self.keep_best))
        if value is None or math.isnan(value):
            return None
        return float(value if self.mode == "min" else -value)

    def expired(self, iterations: Sequence[int], best: int | None) -> list[int]:
        """Return those of the ascending `iterations` that are to be deleted."""
        return [] if self.keeps_all else [each for each in iterations[: -self.max_size] if each != best]
