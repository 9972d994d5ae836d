"""Recognizes a value that only records what `--resume-args` added to the command."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from trainconform.audit.values.formats.tree import ABSENT
from trainconform.audit.values.reading import SCRATCH

_PLACEHOLDER = re.compile(r"\{\w+\}")
_UNSET = ("", "none", "null", "false", "0", "-1")


class ResumeArgs:
    def __init__(self, words: Sequence[str]) -> None:
        self._words = list(words)
        self._options: list[tuple[str, str | None]] = []
        """Each option's name, and its value if it has one."""
        for word in words:
            name, equals, value = word.partition("=")
            if equals or re.match(r"--?[A-Za-z]", word):
                self._options.append((_normalized(name.rpartition(".")[2]), value if equals else None))
            elif self._options and self._options[-1][1] is None:
                self._options[-1] = (self._options[-1][0], word)
            else:
                self._options.append(("", word))

    def explain(self, name: str, expected: Any, actual: Any) -> bool:
        """Whether the arguments alone explain why a restart has `actual` instead of `expected`."""
        if not self._words or not isinstance(actual, str | int | float):
            return False
        if expected is not ABSENT and not isinstance(expected, str | int | float | None):
            return False
        key = _normalized(name.rpartition(".")[2])
        if isinstance(actual, str):
            # An element of a saved sys.argv, or a whole command line.
            is_extra = key.isdecimal() and (expected is ABSENT or self._is_word(str(expected)))
            if (is_extra and self._is_word(actual)) or self._is_longer_command(expected, actual):
                return True
        return any(_records(option, value, key, expected, actual) for option, value in self._options)

    def _is_word(self, text: str) -> bool:
        return any(_matches(word, text) for word in self._words)

    def _is_longer_command(self, expected: Any, actual: str) -> bool:
        if not isinstance(expected, str):
            return False
        shapes = (" ".join(self._words), shlex.join(self._words), repr(self._words)[1:-1])
        added = "|".join(_pattern(shape, r"[^\s,]+") for shape in shapes)
        without = re.compile(rf"(?:^|,? )(?:{added})(?![\w-])")
        return without.sub("", actual, count=1) == without.sub("", expected, count=1)


def _records(option: str, value: str | None, key: str, expected: Any, actual: Any) -> bool:
    text = str(actual).strip("'\"")
    was_unset = expected is ABSENT or str(expected).strip("'\"").lower() in _UNSET
    is_named = key == option or (len(option) > 2 and option in key)
    if not isinstance(actual, bool) and not re.search("[A-Za-z/]", text):
        # A number may be a counter, so accept it only for the option itself, and only if that was unset.
        return key == option and was_unset and text == (value or "1")
    if text.lower() in ("true", "false"):
        if option.startswith("no_") and key == option[3:]:
            return text.lower() == "false"
        said = "true" if value is None or value.lower() != "false" else "false"
        return is_named and text.lower() == said and (was_unset or str(expected).lower() == "true")
    if not was_unset and not isinstance(expected, str):
        return False
    if value is None or _normalized(text) == option:
        return _normalized(text) == option or (key == option and was_unset)
    if is_named:
        return bool(re.fullmatch(_pattern(value, ".+"), text))
    # Under another name, a changed path may mean that the wrong checkpoint was chosen.
    return _matches(value, text) and (was_unset or "/" not in text)


def _normalized(name: str) -> str:
    return name.lstrip("-+").replace("-", "_").lower()


def _matches(word: str, text: str) -> bool:
    return bool(re.fullmatch(_pattern(word, rf"{SCRATCH}\S*"), text))


def _pattern(word: str, placeholder: str) -> str:
    return placeholder.join(map(re.escape, _PLACEHOLDER.split(word)))
