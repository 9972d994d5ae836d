"""Hugging Face's BertTokenizer."""

from pathlib import Path
from typing import Any

from transformers import BertTokenizer

from trainconform.backend import TextPart


class Text(TextPart):
    def build(self, vocab_file: Path, lower_case: bool) -> Any:
        return BertTokenizer.from_pretrained(
            vocab_file.parent, do_lower_case=lower_case, local_files_only=True
        )

    def encode(self, tokenizer: Any, text: str, pair: str | None, max_length: int | None) -> Any:
        return tokenizer(text, pair, truncation=max_length is not None, max_length=max_length)

    def encode_batch(
        self, tokenizer: Any, texts: list[str], pairs: list[str] | None, max_length: int | None
    ) -> Any:
        if max_length is None:
            return tokenizer(texts, pairs, padding=True)
        return tokenizer(texts, pairs, padding="max_length", truncation=True, max_length=max_length)

    def encode_words(self, tokenizer: Any, words: list[str], pair: list[str] | None) -> Any:
        return tokenizer(words, pair, is_split_into_words=True)
