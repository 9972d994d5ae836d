"""A minimal BERT tokenizer, which gives the text clauses their expected ids."""

import re
import string
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass

PAD, UNK, CLS, SEP, MASK = SPECIAL = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

_SPECIAL = re.compile(f"({'|'.join(map(re.escape, SPECIAL))})")
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f]"
)
_MAX_WORD_LENGTH = 100


@dataclass(frozen=True)
class WordPiece:
    vocabulary: Collection[str]
    lower_case: bool = True

    def tokenize(self, text: str) -> list[str]:
        tokens = []
        for span in _SPECIAL.split(text):
            if span in SPECIAL:
                tokens.append(span)
            else:
                tokens += [piece for word in self._words(span) for piece in self._pieces(word)]
        return tokens

    def _words(self, text: str) -> list[str]:
        text = _IDEOGRAPH.sub(r" \g<0> ", "".join(each for each in text if not _is_dropped(each)))
        if self.lower_case:
            # Letter by letter, so that a final sigma is not treated specially.
            letters = unicodedata.normalize("NFD", text)
            text = "".join(each.lower() for each in letters if unicodedata.category(each) != "Mn")
        return "".join(f" {each} " if _is_punctuation(each) else each for each in text).split()

    def _pieces(self, word: str) -> list[str]:
        """Greedy longest match. If nothing matches at some point, the whole word is unknown."""
        if len(word) > _MAX_WORD_LENGTH:
            return [UNK]
        pieces: list[str] = []
        while word:
            mark = "##" if pieces else ""
            size = next((n for n in range(len(word), 0, -1) if mark + word[:n] in self.vocabulary), 0)
            if not size:
                return [UNK]
            pieces.append(mark + word[:size])
            word = word[size:]
        return pieces


def _is_dropped(character: str) -> bool:
    is_control = unicodedata.category(character) in ("Cc", "Cf") and character not in "\t\n\r"
    return is_control or character == "\ufffd"


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")


@dataclass(frozen=True)
class Encoding:
    tokens: list[str]
    segments: list[int]
    mask: list[int]

    def padded(self, width: int) -> "Encoding":
        gap = width - len(self.tokens)
        return Encoding(self.tokens + [PAD] * gap, self.segments + [0] * gap, self.mask + [0] * gap)


def layouts(first: list[str], second: list[str] | None, max_length: int | None = None) -> Iterator[Encoding]:
    """The acceptable encodings, all of the same length.

    When both texts of a pair are truncated and an odd number of tokens fits, BERT's own code gives the extra
    token to the first, and the tokenizers library to the one that was longer. So either may have it.
    """
    for first_loses_ties in (False, True):
        one, two = first[:], (second or [])[:]
        while max_length is not None and len(one) + len(two) + (2 if second is None else 3) > max_length:
            first_loses = len(one) > len(two) or (len(one) == len(two) and first_loses_ties)
            (one if first_loses else two).pop()
        one, two = [CLS, *one, SEP], [] if second is None else [*two, SEP]
        yield Encoding(one + two, [0] * len(one) + [1] * len(two), [1] * (len(one) + len(two)))
