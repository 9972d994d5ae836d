"""The text part: a BERT tokenizer, built from the suite's vocabulary."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainconform.backend.part import Part, absent


class TextPart(Part, ABC):
    """The tokenizer is the framework's own object, which the suite hands back.

    Each way to encode is one call of the framework, with its special tokens added. It returns `input_ids`,
    `token_type_ids` and, if the framework makes one, `attention_mask`, as lists or NumPy arrays of integers.
    Split, cut and pad nothing yourself.
    """

    @abstractmethod
    def build(self, vocab_file: Path, lower_case: bool) -> Any:
        """A tokenizer for this vocab.txt, alone in its folder. It has BERT's special tokens, at other ids.

        With `lower_case` it is BERT's uncased kind, which also strips accents; without, it does neither.
        """

    @abstractmethod
    def encode(
        self, tokenizer: Any, text: str, pair: str | None, max_length: int | None
    ) -> Mapping[str, Any]:
        """One flat row for each name, unpadded. With `max_length`, truncate: of a pair, the longer first."""

    def encode_batch(
        self, tokenizer: Any, texts: list[str], pairs: list[str] | None, max_length: int | None
    ) -> Mapping[str, Any]:
        """A row for each text, padded to the longest; with `max_length`, truncated and padded to that."""
        raise absent("text.encode_batch")

    def encode_words(self, tokenizer: Any, words: list[str], pair: list[str] | None) -> Mapping[str, Any]:
        """One flat row for each name, from a text that is already split into words. Do not join them."""
        raise absent("text.encode_words")
