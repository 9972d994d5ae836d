"""BERT tokenizers: which pieces a text has, and how they are laid out in rows."""

from collections.abc import Callable

from trainconform.backend import TextPart, Unsupported
from trainconform.clause import Level, clause
from trainconform.clauses.text import texts
from trainconform.clauses.text.texts import CASED_WORDS, WORDS, Tokenizer
from trainconform.clauses.text.wordpiece import layouts
from trainconform.harness.expect import brief
from trainconform.harness.verdict import note, scenario, under_test

_SHORT, _LONG, _OTHER_LONG = "the cat", "a b c d e f g h i j", "l k j i h g f e d c b"
_TRUNCATED = {
    "one text is too long": (_LONG, None, 7),
    "one text is one token too long": (_LONG, None, 11),
    "one text just fits": (_LONG, None, 12),
    "one text is shorter than the limit": (_SHORT, None, 9),
    "the cut falls inside a word": ("the unaffable cat", None, 5),
    "the first text of a pair is long": (_LONG, _SHORT, 11),
    "the second text of a pair is long": (_SHORT, _LONG, 11),
    "both texts of a pair are long": (_LONG, _OTHER_LONG, 11),
    "both texts of a pair are long, and an odd number of tokens fits": (_LONG, _OTHER_LONG, 12),
    "a pair just fits": (_LONG, _SHORT, 15),
}
# The longest text is neither the first nor the one with the most words.
_BATCH = ["the cat sat on", "unaffable players unaffable", "mat"]
_BATCH_PAIRS = ["a", "b c", _LONG]


@clause(
    "text.pre-split",
    Level.CORE,
    source="Paddle, test_is_split_into_words",
    cost="Pre-split text, as used for tagging, reaches the model as ids that it was not trained on.",
    cure="Put each word through the same steps as raw text, instead of looking it up as a token.",
)
def pre_split(text: TextPart) -> None:
    """Pre-split words are tokenized as by BERT's WordPiece.

    Expected ids come from the suite's own WordPiece and small vocabulary. The words have several pieces,
    unknown parts, capitals, accents, punctuation and Chinese characters, and one is too long. A pair and a
    cased tokenizer are tested too, but not special tokens among the words.
    """
    tokenizer = Tokenizer(text)
    texts.checked_row(text.encode_words(tokenizer.native, ["cat"], None), "encode_words")
    for kind, words in WORDS.items():
        _expect_words(text, tokenizer, kind, words)
    _expect_words(text, tokenizer, "a pair", ["unaffable", "cat"], ["The", "players", "sat"])
    _if_cased(text, lambda cased: _expect_words(text, cased, "a cased tokenizer", CASED_WORDS))


def _if_cased(part: TextPart, check: Callable[[Tokenizer], None]) -> None:
    try:
        cased = Tokenizer(part, lower_case=False)
    except Unsupported as reason:
        note(f"no cased tokenizer was tried: {reason}")
    else:
        check(cased)


def _expect_words(
    part: TextPart, tokenizer: Tokenizer, kind: str, words: list[str], pair: list[str] | None = None
) -> None:
    with scenario(f"{kind}: {_shown(words, pair)}"):
        with under_test("encoding the words"):
            found = part.encode_words(tokenizer.native, words[:], pair and pair[:])
        expected_rows = layouts(tokenizer.expected(words), pair and tokenizer.expected(pair))
        texts.expect_row(texts.checked_row(found, "encode_words"), expected_rows)


@clause(
    "text.padding",
    Level.CORE,
    source="Paddle, test_no_padding",
    cost="The model attends to padding, misses a separator, or confuses the two texts of a pair.",
    cure="Truncate first, reserving space for the special tokens. Then add those, and pad with [PAD]'s own "
    "id.",
)
def padding(text: TextPart) -> None:
    """Token ids and segment ids match BERT's for a single text and a pair: unpadded, truncated and padded.

    Expected ids come from the suite's own WordPiece, with a vocabulary in which [PAD] is not 0. Truncation
    removes from the end of the longer text and keeps the special tokens. Padding goes on the right, in
    segment 0, and the attention mask, if any, is 0 only there. Settings must not carry over between calls.
    Tokenizers disagree on which text of a pair keeps an odd token, so either may, and on an empty second
    text, so that is not tested.
    """
    tokenizer = Tokenizer(text)
    texts.checked_row(text.encode(tokenizer.native, "cat", None, None), "encode")
    texts.checked_rows(text.encode_batch(tokenizer.native, ["cat", "mat"], None, None), "encode_batch")
    for kind, words in WORDS.items():
        _expect_text(text, tokenizer, kind, " ".join(words))
    _expect_text(
        text, tokenizer, "odd spaces and control characters", " the\tcat\r\nsat\xa0on  \x07mat\u200b "
    )
    _expect_text(text, tokenizer, "an empty text", "")
    _expect_text(text, tokenizer, "a pair", "unaffable cat", "The players sat")
    _if_cased(text, lambda cased: _expect_text(text, cased, "a cased tokenizer", " ".join(CASED_WORDS)))
    for kind, (first, second, max_length) in _TRUNCATED.items():
        _expect_text(text, tokenizer, f"{kind}, with max_length {max_length}", first, second, max_length)
    for pairs in (None, _BATCH_PAIRS):
        for limit in (None, 20, 7):
            _expect_batch(text, tokenizer, pairs, limit)
    for first in (_SHORT, _LONG):
        _expect_text(text, tokenizer, "no padding or limit, after a call with both", first)


def _expect_text(
    part: TextPart,
    tokenizer: Tokenizer,
    kind: str,
    text: str,
    pair: str | None = None,
    max_length: int | None = None,
) -> None:
    with scenario(f"{kind}: {_shown(text, pair)}"):
        with under_test("encoding the text"):
            found = part.encode(tokenizer.native, text, pair, max_length)
        expected_rows = layouts(
            tokenizer.expected(text), None if pair is None else tokenizer.expected(pair), max_length
        )
        texts.expect_row(texts.checked_row(found, "encode"), expected_rows)


def _expect_batch(part: TextPart, tokenizer: Tokenizer, pairs: list[str] | None, limit: int | None) -> None:
    expected_rows = [
        list(layouts(tokenizer.expected(text), pairs and tokenizer.expected(pairs[at]), limit))
        for at, text in enumerate(_BATCH)
    ]
    width = limit or max(len(rows[0].tokens) for rows in expected_rows)
    kind = f"a batch of {'pairs' if pairs else 'texts'}, padded to {limit or 'the longest'}"
    with scenario(f"{kind}: {_shown(_BATCH, pairs)}"):
        with under_test("encoding the batch"):
            found = part.encode_batch(tokenizer.native, _BATCH[:], pairs and pairs[:], limit)
        padded = [[row.padded(width) for row in rows] for rows in expected_rows]
        texts.expect_rows(texts.checked_rows(found, "encode_batch"), padded)


def _shown(first: object, second: object) -> str:
    return brief(first) if second is None else f"{brief(first)} and {brief(second)}"
