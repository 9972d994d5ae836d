"""Shows text that came from a backend or a user as text: never as markup or terminal commands."""

import re
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_NAME_WIDTH = 12


def printable(text: str) -> str:
    """Safe for a terminal and for XML: colours are dropped, and other control characters escaped."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], _COLOURS.sub("", text))


def new_console() -> Console:
    """Bound to the present stdout, which pytest's own output is kept away from. It never breaks a line."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(file=sys.stdout, markup=False, emoji=False, highlight=False, soft_wrap=True)


def show_fields(console: Console, rows: Iterable[tuple[str, str]], verbatim: Iterable[str] = ()) -> None:
    """Names beside texts. On a terminal, texts are wrapped, except for the `verbatim` names."""
    for name, text in rows:
        lines = printable(text).splitlines()
        if console.is_terminal and name not in verbatim:
            width = max(40, min(console.width, 120) - _NAME_WIDTH)
            lines = [line.plain.rstrip() for line in Text("\n".join(lines)).wrap(console, width)]
        body = ("\n" + " " * _NAME_WIDTH).join(lines)
        console.print(Text.assemble((f"  {name}".ljust(_NAME_WIDTH), "dim"), body))
