"""Writes a command so that it survives being shown, copied and pasted."""

import os
import shlex
from collections.abc import Iterable


def command_line(words: Iterable[str]) -> str:
    """One line. A report indents a newline and escapes control characters, which would change the word."""
    return " ".join(shlex.quote(word) if word.isprintable() else _escaped(word) for word in words)


def _escaped(word: str) -> str:
    """In the `$'...'` of bash and zsh."""
    spelled = os.fsencode(word).decode("latin-1").encode("unicode_escape").decode()
    return "$'" + spelled.replace("'", r"\'") + "'"
