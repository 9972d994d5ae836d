"""Recognizes timestamps, durations and rates among a run's values.

A timestamp falls inside the run. A duration is no longer than the run, but many losses are too, so it must
also be a whole number of some clock's ticks. If that could be chance (a rounded number, or a float32 near 1),
its name or unit must also say that it is a duration. A name alone is never enough.
"""

import math
import re
import time
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from trainconform.audit.values.comparison import RunFiles
from trainconform.audit.values.formats.tree import Timestamp

_DAY = 86400
_DATE = r"(?P<year>2\d{3})[-/._]?(?P<month>[01]\d)[-/._]?(?P<day>[0-3]\d)"
_TIME = (
    r"(?P<hour>[0-2]\d)(?:[-:_.h]?(?P<minute>[0-5]\d)(?:[-:_.m]?(?P<second>[0-5]\d)(?:[.,_-]?\d{3,9})?)?)?"
)
_STAMP = re.compile(rf"{_DATE}(?:[-T_ @]{{0,2}}{_TIME})?(?:Z|(?P<zone>[-+]\d\d):?(?P<zone_minutes>\d\d))?")
_TIME_OF_DAY = re.compile(_TIME)
_STOPWATCH = re.compile(r"(?:(\d{1,3}):)?([0-5]\d):([0-5]\d(?:\.\d+)?)")
TIME_PATTERN = (
    r"(?<![\d.])(?:"
    + re.sub(r"\?P<\w+>", "?:", _STAMP.pattern)
    + r"|\d\d?:\d\d(?::\d\d)?(?:[.,]\d{3,9})?|\d\d-\d\d-\d\d)(?!\d)"
)
"""Finds a date or a time in a text."""

_DURATION_NAME = re.compile(
    r"(?<![a-z])(elapsed|durations?|(run|wall|up|cpu)?times?|wall(clock)?|took|spent|dt|latency|sec(ond)?s?)"
    r"(?![a-z])|_s$"
)
_RATE_NAME = re.compile(r"(?<![a-z])(speed|throughput|per_s|[fist]ps)(?![a-z])|/s$")
_UNITS = {"ms": 1e3, "millis": 1e3, "us": 1e6, "ns": 1e9, "min": 1 / 60, "minutes": 1 / 60, "hours": 1 / 3600}
_MAX_CHANCE = 1e-3


def is_timestamp(value: Any, run: RunFiles) -> bool:
    match value:
        case Timestamp(when, resolution):
            return bool(_is_inside(when.replace(tzinfo=UTC).timestamp(), resolution, run, _zones(run)))
        case str():
            return _is_timestamp_text(value, run)
        case int() | float() if not isinstance(value, bool) and abs(value) < 1 << 63:
            return bool(timestamp_mask(np.array(value), run)) or _is_timestamp_text(str(value), run)
    return False


def timestamp_mask(array: Any, run: RunFiles) -> Any:
    """For each element, whether it is a time inside the run."""
    if array.dtype.kind == "M":
        seconds = array.astype("M8[us]").astype(np.int64) / 1e6
        tick = np.timedelta64(1, np.datetime_data(array.dtype)[0]).astype("m8[us]").astype(np.int64) / 1e6  # type: ignore[call-overload]
        return np.any([_is_inside(seconds, tick, run, [zone]) for zone in _zones(run)], axis=0)
    found = np.zeros(array.shape, bool)
    if array.dtype.kind not in "iuf" or array.itemsize < 4:
        return found
    with np.errstate(all="ignore"):
        numbers = array.astype(float)
    tick = 128 if array.dtype == np.float32 else 1
    for per_second in (1 / 60, 1, 1e3, 1e6, 1e9):
        with np.errstate(all="ignore"):
            seconds = numbers / per_second
        slack = max(tick, 1 / per_second)
        found |= (run.began - slack <= seconds) & (seconds <= run.ended + slack / 2)
    if array.itemsize == 8:
        # `time.monotonic` and `time.perf_counter` count from the machine's start.
        since_boot = numbers / (1 if array.dtype.kind == "f" else 1e9) + (time.time() - time.monotonic())
        found |= (run.began - 0.01 <= since_boot) & (since_boot <= run.ended + 0.01)
    return found


def _zones(run: RunFiles) -> list[int]:
    return [0, time.localtime(run.began).tm_gmtoff]


def _is_inside(seconds: Any, resolution: float, run: RunFiles, zones: list[int]) -> Any:
    """`seconds` is local time in one of the zones, rounded down to the resolution."""
    return np.any(
        [(run.began - resolution <= seconds - z) & (seconds - z <= run.ended) for z in zones], axis=0
    )


def _is_timestamp_text(text: str, run: RunFiles) -> bool:
    found = _STAMP.fullmatch(text) or (len(text) > 4 and _TIME_OF_DAY.fullmatch(text))
    if not found:
        return False
    parts, zones = found.groupdict(), _zones(run)
    ticks = {"hour": 3600, "minute": 60, "second": 1}
    resolution = min((tick for key, tick in ticks.items() if parts[key]), default=_DAY)
    seconds = sum(int(parts[key] or 0) * tick for key, tick in ticks.items())
    if parts.get("zone"):
        zones.append(int(parts["zone"]) * 3600 + int(parts["zone"][0] + parts["zone_minutes"]) * 60)
    if "year" not in parts:
        days = [run.began // _DAY * _DAY + shift for shift in (-_DAY, 0, _DAY)]
    else:
        try:
            year, month, day = (int(parts[key]) for key in ("year", "month", "day"))
            days = [datetime(year, month, day, tzinfo=UTC).timestamp()]
        except ValueError:
            return False
    return any(_is_inside(midnight + seconds, resolution, run, zones) for midnight in days)


def are_durations(samples: Sequence[tuple[Any, RunFiles]], name: str, unit: str = "") -> bool:
    """The samples are one value in several runs, or the elements of one list. `unit` follows it in a text."""
    words = _snake_case(name)
    is_named = bool(_DURATION_NAME.search(words)) or unit in ("s", "sec", "secs", "seconds", *_UNITS)
    scale = next((_UNITS[word] for word in [unit, *re.findall("[a-z]+", words)] if word in _UNITS), None)
    if all(_stopwatch(value) is not None for value, _ in samples):
        return all(_fits(_stopwatch(value), run) for value, run in samples)
    if not all(type(value) in (int, float) and abs(value) < 1 << 63 for value, _ in samples):
        return False
    for per_second in {1, 1e3, scale or 1}:
        if all(_fits(value / per_second, run) for value, run in samples):
            chance = [_chance_of_tick(value, per_second) for value, _ in samples]
            if None not in chance and (
                math.prod(filter(None, chance)) <= _MAX_CHANCE or (is_named and per_second == (scale or 1))
            ):
                return True
    return False


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _stopwatch(value: Any) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and (found := _STOPWATCH.fullmatch(value)):
        return int(found[1] or 0) * 3600 + int(found[2]) * 60 + float(found[3])
    return None


def _fits(seconds: Any, run: RunFiles) -> bool:
    longest = run.ended - run.began
    return bool(0 <= seconds <= (longest + 1 if seconds % 1 == 0 else longest + 0.05))


def _chance_of_tick(value: float, per_second: float) -> float | None:
    """The probability that an arbitrary number lies on a clock tick like this one. None if it is off-tick."""
    # Rounded, a count divided by a power of two, or of half precision.
    if round(value, 6) == value or (value * 4096) % 1 == 0 or (math.frexp(value)[0] * 2048) % 1 == 0:
        return 1
    is_single = float(np.float32(value)) == value
    spacing = float(np.spacing(np.float32(value))) if is_single else math.ulp(value)
    # Two readings of `time.time` differ by a multiple of the spacing of floats near them.
    tick = math.ulp(time.time()) * per_second
    if value % tick == 0:
        return min(1, spacing / tick)
    # The other clocks count nanoseconds. Their float readings get coarser with the machine's uptime.
    coarse = math.ulp(time.monotonic())
    error = 4e9 * max(math.ulp(max(value / per_second, 100)), 0 if value % (coarse / 2) else coarse)
    nanoseconds = value / per_second * 1e9
    if abs(nanoseconds - round(nanoseconds)) <= error:
        return 1 if is_single or round(value, 9) == value else min(1, 2 * error)
    return None


def is_rate(values: tuple[float, float], durations: tuple[float, float], name: str) -> bool:
    """Whether the values are a fixed count divided by each run's duration, or the inverse."""
    if min(*values, *durations) <= 0 or not all(map(math.isfinite, values)):
        return False
    # A loose fit happens by chance too often, so it also needs a matching name.
    is_named = any(pattern.search(_snake_case(name)) for pattern in (_DURATION_NAME, _RATE_NAME))
    error = min(0.02, 1e-3 + sum(map(_rounding, (*values, *durations)))) if is_named else 1e-12
    pairs = list(zip(values, durations, strict=True))
    for counts in ([value * span for value, span in pairs], [span / value for value, span in pairs]):
        if max(counts) < 1e15 and all(abs(count - round(counts[0])) <= error * count for count in counts):
            return True
    return False


def _rounding(value: float) -> float:
    """Its relative error, assuming that it was rounded to the decimals that it has."""
    return next((0.5 / 10**digits / value for digits in range(7) if round(value, digits) == value), 0)
