"""Tells the values that differ between any two runs, and are not training's: time stamps and timings."""

import math
import re
import time
from typing import Any

import numpy as np

from trainconform.audit.values.reading import Moment

_DAY = 86400
_DATE = re.compile(r"\d{4}[-/]?\d\d[-/]?\d\d[-T_ @]?\d\d[-:_]?\d\d|\d\d?:\d\d:\d\d")
_TIMING = re.compile(
    r"(^|_)(time|times|timestamp|date|datetime|elapsed|duration|runtime|walltime|wallclock|throughput|pid|"
    r"secs?|seconds?|ms|ns)(_(s|ms|ns|taken|stamp|total|utc))?$|(^|_)(elapsed|timestamp|duration)_|[a-z]ed_at$",
    re.IGNORECASE,
)


def is_clock_reading(name: str, value: Any) -> bool:
    """By its value, or by its name where it is a single value. A tensor's name never counts."""
    if isinstance(value, Moment):
        return True
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "Mm":
            return True
        if value.size != 1:
            return value.size > 0 and value.dtype.itemsize == 8 and all(map(_is_near_now, value.flat))
        value = value.item()
    if _TIMING.search(re.sub(r"[/\- ]", "_", re.sub(r"(\.\d+)+$", "", name).rpartition(".")[2])):
        return isinstance(value, int | float | str)
    if isinstance(value, str):
        is_number = re.fullmatch(r"\d+(\.\d+)?", value)
        return _is_near_now(float(value)) if is_number else bool(_DATE.search(value))
    return _is_near_now(value)


def _is_near_now(value: Any) -> bool:
    if isinstance(value, int) and value.bit_length() > 64:
        return False
    if not isinstance(value, int | float | np.integer | np.floating) or not math.isfinite(value):
        return False
    return any(abs(float(value) / per_second - time.time()) < _DAY for per_second in (1, 1e3, 1e6, 1e9))
