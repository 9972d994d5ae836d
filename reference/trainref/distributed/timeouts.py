"""How long a rank waits for the others."""

import datetime
import math
import numbers
import os
from typing import NamedTuple, TypeAlias

Duration: TypeAlias = float | datetime.timedelta


class Timeouts(NamedTuple):
    timeout: float = 1800.0  # seconds, as in PyTorch and Paddle
    grace: float = 20.0  # once the job is told to stop. Slurm and Kubernetes send SIGKILL after 30

    def with_environment(self) -> "Timeouts":
        found = {}
        for name in self._fields:
            variable = f"TRAINREF_{name.upper()}"
            if text := os.environ.get(variable):
                try:
                    found[name] = _seconds(variable, float(text))
                except ValueError:
                    message = f"{variable} must be a number of seconds above 0, found {text!r}"
                    raise ValueError(message) from None
        return self._replace(**found)


def given_timeouts(**durations: Duration | None) -> dict[str, float]:
    """Return those that are not None, in seconds."""
    return {name: _seconds(name, value) for name, value in durations.items() if value is not None}


def _seconds(name: str, value: object) -> float:
    seconds = value.total_seconds() if isinstance(value, datetime.timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, found {value!r}")
    if math.isnan(seconds) or seconds <= 0:
        raise ValueError(f"{name} must be above 0, found {value!r}")
    return float(seconds)
