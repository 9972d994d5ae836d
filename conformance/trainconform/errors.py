"""Errors that the user can fix, which are shown as one message and no traceback."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """Wrong arguments, a bad file, or a backend that cannot be loaded."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, with a leading space; empty if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
