"""Recognizes pids, addresses, UUIDs and random tokens among a run's values."""

import re
from typing import Any

from trainconform.audit.values.comparison import RunFiles

# Versions 3 and 5 are hashes of content.
UUID_PATTERN = r"(?i:[0-9a-f]{8}-?[0-9a-f]{4}-?[1467][0-9a-f]{3}-?[89ab][0-9a-f]{3}-?[0-9a-f]{12})"
ADDRESS_PATTERN = r"0x[0-9a-f]{12}"
_MIN_STRETCH = 5


def kind_of_identifier(value: Any, run: RunFiles) -> str:
    if isinstance(value, str) and re.fullmatch(ADDRESS_PATTERN, value):
        value = int(value, 16)
    if type(value) is int and value in run.pids:
        return "a process id"
    # Where Linux puts the heap and the stacks of a 64-bit process.
    if type(value) is int and 1 << 46 <= value < 1 << 48 and value % 8 == 0:
        return "an address"
    return "a UUID" if isinstance(value, str) and re.fullmatch(UUID_PATTERN, value) else ""


def are_random_tokens(first: Any, second: Any) -> bool:
    """Whether the strings differ only in one alphanumeric stretch, and in most characters of it."""
    if not isinstance(first, str) or not isinstance(second, str) or len(first) != len(second):
        return False
    unequal = [at for at in range(len(first)) if first[at] != second[at]] or [0]
    ours, theirs = (each[unequal[0] : unequal[-1] + 1] for each in (first, second))
    both = ours + theirs
    return (
        len(ours) >= _MIN_STRETCH
        and bool(re.fullmatch(r"[\w-]+", both, re.ASCII) and re.search("[A-Za-z]", both))
        and bool(re.search(r"\d|[a-z][A-Z]", both))
        and 2 * len(unequal) > len(ours)
    )
