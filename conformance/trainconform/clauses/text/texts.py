"""The text clauses' vocabulary and words, and checks of a tokenizer's output."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainconform.backend import TextPart
from trainconform.clauses.text.wordpiece import CLS, MASK, PAD, SEP, UNK, Encoding, WordPiece
from trainconform.harness.expect import brief, expect, expect_equal, require
from trainconform.harness.verdict import note

# No special token has the id that it has in BERT's own vocabulary, or in a library's default one.
VOCABULARY = (
    *("the", "cat", "sat", "on", "mat", MASK, SEP, UNK, PAD, CLS, "The", "Cat"),
    *("a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l", "##a", "s", "t", "don"),
    *("un", "##aff", "##able", "able", "play", "##s", "##ing", "playing", "player", "##er", "##ers"),
    *("cafe", "café", "naive", "мир", "##ы", "中", "文", "中文", "##文"),
    *(",", ".", "'", "-", "$", "¿", "。", "4", "##2"),
)

WORDS = {
    "words that are in the vocabulary": ["the", "cat", "sat", "on", "the", "mat"],
    "words of several pieces": ["unaffable", "cats", "42", "миры"],
    "neighbours that would make one word": ["play", "s", "un", "able"],
    "words with more than one way to split": ["playing", "players"],
    "an unknown word": ["the", "zebra", "sat"],
    "a word whose end is unknown": ["playz", "cat"],
    "capitals": ["The", "Cat", "SAT", "МИР"],
    "accents": ["café", "naïve", "cafe\u0301s"],
    "punctuation inside words": ["don't", "cat-mat,", "$4", "¿cat."],
    "Chinese characters": ["中文", "cat中。"],
    # Tokenizers set the limit at 100 or at 200.
    "words of 60 and of 250 letters": ["a" * 60, "a" * 250],
}
CASED_WORDS = ["The", "Cat", "the", "SAT", "café", "cafe"]

_MASK = "attention_mask"


class Tokenizer:
    """The framework's tokenizer for the vocabulary, together with the suite's own."""

    def __init__(self, part: TextPart, lower_case: bool = True) -> None:
        path = Path("uncased" if lower_case else "cased", "vocab.txt").absolute()
        path.parent.mkdir(exist_ok=True)
        path.write_text("".join(f"{token}\n" for token in VOCABULARY), encoding="utf-8")
        self.native = part.build(path, lower_case)
        self._plain = WordPiece(VOCABULARY, lower_case)

    def expected(self, text: str | list[str]) -> list[str]:
        """The expected tokens of a text, or of its words."""
        return self._plain.tokenize(text if isinstance(text, str) else " ".join(text))


def checked_row(found: Any, method: str) -> dict[str, list[int]]:
    return {name: _integers(row, f"{method}()[{name!r}]") for name, row in _fields(found, method).items()}


def checked_rows(found: Any, method: str) -> dict[str, list[list[int]]]:
    """Checks only the types. A wrong number or length of rows is the framework's violation."""
    tables = {}
    for name, rows in _fields(found, method).items():
        source = f"{method}()[{name!r}]"
        tables[name] = [_integers(row, f"each row of {source}") for row in _items(rows, source)]
    return tables


def _fields(found: Any, method: str) -> dict[str, Any]:
    require(isinstance(found, Mapping), f"{method}() must return a mapping; found {brief(found)}")
    for name in ("input_ids", "token_type_ids"):
        require(name in found, f"{method}() must return {name}; found {brief(list(found))}")
    return {name: found[name] for name in ("input_ids", "token_type_ids", _MASK) if name in found}


def _items(value: Any, source: str) -> list[Any]:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    require(
        isinstance(items, list | tuple), f"{source} must be a list or a NumPy array; found {brief(value)}"
    )
    return list(items)


def _integers(value: Any, source: str) -> list[int]:
    items = _items(value, source)
    are_integers = all(isinstance(item, int | np.integer | np.bool_) for item in items)
    require(are_integers, f"{source} must be one flat row of integers; found {brief(value)}")
    return [int(item) for item in items]


def expect_row(found: Mapping[str, list[int]], expected_rows: Iterable[Encoding], place: str = "") -> None:
    """Compares tokens instead of ids, for a more readable message."""
    tokens = [VOCABULARY[at] if 0 <= at < len(VOCABULARY) else f"id {at}" for at in found["input_ids"]]
    rows = list(expected_rows)
    expected = next((row for row in rows if row.tokens == tokens), rows[0])
    expect_equal(tokens, expected.tokens, f"{place}the tokens of input_ids")
    expect_equal(found["token_type_ids"], expected.segments, f"{place}token_type_ids")
    if _MASK in found:
        expect_equal(found[_MASK], expected.mask, f"{place}{_MASK}")
    else:
        note("the adapter gives no attention mask")


def expect_rows(found: Mapping[str, list[list[int]]], expected_rows: list[list[Encoding]]) -> None:
    for name, rows in found.items():
        expect(len(rows) == len(expected_rows), name, f"{len(expected_rows)} rows", f"{len(rows)} rows")
    for index, choices in enumerate(expected_rows):
        expect_row({name: rows[index] for name, rows in found.items()}, choices, f"row {index}, ")
