"""Reads a text file's lines from a byte offset."""

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path


def read_lines(path: Path, start: int) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, without its line ending, and the offset at which it begins."""
    for offset, raw in _raw_lines(path, start):
        try:
            line = raw.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(
                f"{locate_line(path, offset)} is not UTF-8 text ({error}). Convert or decompress the file, "
                "or pass a `read` function for its format"
            ) from None
        if line.strip():
            yield offset, line.rstrip("\r\n")


def locate_line(path: Path, offset: int) -> str:
    """For an error message. It counts the lines from the start of the file."""
    before = sum(1 for _ in takewhile(lambda line: line[0] < offset, _raw_lines(path, 0)))
    return f"{path}, line {before + 1}"


def _raw_lines(path: Path, offset: int) -> Iterator[tuple[int, bytes]]:
    # Text mode knows all three line endings, and Latin-1 has one character for each byte.
    with path.open(encoding="latin-1", newline="") as file:
        file.seek(offset)
        for line in file:
            yield offset, line.encode("latin-1")
            offset += len(line)
