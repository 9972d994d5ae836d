"""Reads a log as rows, each a shape (its words) and its numbers."""

import calendar
import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from trainconform.audit.checkpoints import tensorboard
from trainconform.audit.checkpoints.layout import is_text
from trainconform.audit.values.clocks import TIME_PATTERN
from trainconform.audit.values.identifiers import UUID_PATTERN
from trainconform.faults.content import Content

_DATE_WORDS = "|".join(filter(None, [*calendar.day_abbr, *calendar.month_abbr]))
_NOISE = re.compile(
    rf"\x1b\[[0-9;]*[A-Za-z]|{UUID_PATTERN}|{TIME_PATTERN}|\b(?:{_DATE_WORDS})\b(?: +\d\d?\b)?"
    r"|\b(?=[a-f]*\d)(?!\d+(?:e\d*)?\b)[0-9a-f]{7,}\b|[\u2580-\u259f]"
)
_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|\b(?:nan|inf|infinity)\b)", re.I)
_FLAG = re.compile(r"\b(?:true|false|null|none)\b", re.I)


@dataclass(frozen=True)
class Row:
    shape: str
    numbers: tuple[str, ...]
    text: str = field(compare=False)


def can_read(content: Content) -> bool:
    head = content.read(4096)
    return is_text(head) or tensorboard.is_event_file(head)


def read_rows(content: Content, header: str = "") -> list[Row]:
    """Every line or entry. `header` is the first line of the file that this one may continue."""
    data = content.read()
    if tensorboard.is_event_file(data):
        return [_row(line) for line in tensorboard.lines_in(data)]
    text = data.decode("utf-8-sig", errors="replace")
    with suppress(ValueError, RecursionError):
        if entries := list(_entries(json.loads(text), "")) if _is_one_document(text) else []:
            return [_row(each) for each in entries]
    lines = [line for line in text.splitlines() if line.strip()]
    for first in (*lines[:1], header):
        if table := _table(first, lines):
            return table
    return [_row(line) for line in lines]


def _is_one_document(text: str) -> bool:
    """A JSON Lines file with one line parses as a document too, but ends in its only newline."""
    return text.lstrip().startswith("[") or text.count("\n") != 1 or not text.endswith("\n") or "[" in text


def _entries(node: Any, path: str) -> Iterator[str]:
    """The elements of each list in a JSON document, and the items of each object that has numbers as keys."""
    if isinstance(node, list):
        yield from (f"{path}{json.dumps(each, sort_keys=True)}" for each in node)
    elif isinstance(node, dict):
        for key, value in node.items():
            if _NUMBER.search(key) and not isinstance(value, list):
                yield f"{path}{key}: {json.dumps(value, sort_keys=True)}"
            else:
                yield from _entries(value, f"{path}{key}: ")


def _table(header: str, lines: list[str]) -> list[Row]:
    """Cells go by their column's name, since a logger may add columns as it meets new metrics."""
    for delimiter in ",\t":
        with suppress(csv.Error):
            names = next(csv.reader([header], delimiter=delimiter), [])
            cells = list(csv.reader(lines, delimiter=delimiter))
            is_header = len(names) > 1 and not any(re.search(r"(?<![\w@-])\d", name) for name in names)
            if is_header and 2 * sum(len(each) == len(names) for each in cells) > len(cells):
                named = (sorted(zip(names, each, strict=False)) for each in cells)
                texts = (" ".join(f"{name}={cell}" for name, cell in each if cell) for each in named)
                return [_row(text, line) for text, line in zip(texts, lines, strict=False)]
    return []


def _row(text: str, shown: str = "") -> Row:
    plain = _FLAG.sub("?", _NOISE.sub("", text)).replace("#", "")
    return Row("".join(_NUMBER.sub("#", plain).split()), tuple(_NUMBER.findall(plain)), shown or text.strip())
