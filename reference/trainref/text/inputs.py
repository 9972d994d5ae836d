"""Tells one text from a batch, and checks what the `tokenizers` library would refuse without saying why."""

import reprlib
from collections.abc import Iterable, Mapping, Set
from typing import Any

Text = str | list[str]
"""One text, or its words."""


def as_batch(name: str, given: Any, is_split: bool) -> tuple[list[Text], bool]:
    """The texts, and whether they came as a batch."""
    if not is_split:
        if isinstance(given, str):
            return [checked_string(name, given)], False
        return [*_strings(name, given, "a string or a list of strings")], True
    expected = "a list of words, or a list of such lists, with is_split_into_words=True"
    items = _items(name, given, expected)
    if not items or isinstance(items[0], str):
        return [_strings(name, items, expected)], False
    return [_strings(f"{name}[{at}]", words, "a list of words") for at, words in enumerate(items)], True


def checked_string(name: str, value: Any) -> str:
    if not isinstance(value, str):
        hint = "; for words pass is_split_into_words=True, and for pairs text_pair"
        raise TypeError(
            f"{name} must be a string; found {reprlib.repr(value)}"
            + (hint if isinstance(value, list | tuple) else "")
        )
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a lone surrogate at {error.start}; it was decoded wrongly") from None
    return value


def _items(name: str, given: Any, expected: str) -> list[Any]:
    if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
        raise TypeError(f"{name} must be {expected}; found {reprlib.repr(given)}")
    return list(given)


def _strings(name: str, given: Any, expected: str) -> list[str]:
    return [checked_string(f"{name}[{at}]", item) for at, item in enumerate(_items(name, given, expected))]
