"""Reads text: JSON, JSON Lines, a table by its columns, and anything else by its lines."""

import json
import re
from contextlib import suppress
from typing import Any

from trainconform.audit.values.formats.buffers import Buffer
from trainconform.audit.values.formats.tree import Budget, DictNode, Label, MetaKey, annotated

_BINARY = re.compile(rb"[\x00-\x07\x0e-\x1a\x1c-\x1f]")
_INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"-?([0-9]+\.[0-9]+([eE][-+]?[0-9]+)?|[0-9][eE][-+][0-9]+)")
_MEASUREMENT = re.compile(r"\d[.:]\d|\d{4}")
_MAX_FLOAT_CHARACTERS = 26


def read_text(data: Buffer, budget: Budget) -> Any:
    """Raises ValueError if it is not text."""
    if _BINARY.search(data):
        raise ValueError("not text")
    text = str(data, "utf-8-sig")
    with suppress(ValueError):
        return parse_json(text)
    budget.spend(values=text.count("\n") // 2)
    newline = "\r\n" if "\r\n" in text else "\n"
    lines = text.removesuffix(newline).split(newline)
    with suppress(ValueError):
        return [parse_json(line) for line in lines if line.strip(" \t\r")]
    ending = f"lines that end in {newline!r}{'' if text.endswith(newline) else ', but for the last'}"
    tables = (_table(lines, delimiter) for delimiter in ",\t; ")
    return annotated(next(filter(None, tables), lines), layout=Label(ending))


def parse_json(text: str) -> Any:
    return json.loads(text, object_pairs_hook=DictNode)


def as_number(text: str) -> int | float | None:
    """None for leading zeros or more digits than a float holds, since converting would lose them."""
    if _INTEGER.fullmatch(text) and text != "-0":
        return int(text)
    return float(text) if len(text) <= _MAX_FLOAT_CHARACTERS and _FLOAT.fullmatch(text) else None


def _table(lines: list[str], delimiter: str) -> DictNode | None:
    if len(lines) < 2 or delimiter not in lines[0] or len({line.count(delimiter) for line in lines}) > 1:
        return None
    rows = [[_cell(each) for each in line.split(delimiter)] for line in lines]
    if delimiter == " " and any(isinstance(each, str) for row in rows[1:] for each in row):
        return None  # Sentences that happen to be of one length.
    has_header = all(isinstance(each, str) and not _MEASUREMENT.search(each) for each in rows[0])
    names = rows.pop(0) if has_header else range(len(rows[0]))
    table = DictNode(zip(names, map(list, zip(*rows, strict=True)), strict=True))
    table[MetaKey("delimiter", shown=True)] = Label(delimiter)
    return table


def _cell(text: str) -> Any:
    number = as_number(text)
    return text if number is None else number
