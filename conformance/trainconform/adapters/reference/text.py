"""trainref's BertTokenizer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import trainref
from trainconform.adapters.reference.device import on_device
from trainconform.backend import Array, Arrays, NotRun, TextPart


class Text(TextPart):
    def build(self, vocab_file: Path, lower_case: bool) -> Any:
        try:
            return trainref.text.BertTokenizer(vocab_file, do_lower_case=lower_case)
        except ImportError as missing:
            if missing.name != "tokenizers":
                raise
            raise NotRun(str(missing)) from None

    def encode(self, tokenizer: Any, text: str, pair: str | None, max_length: int | None) -> Arrays:
        return _only_row(tokenizer(text, pair, truncation=max_length is not None, max_length=max_length))

    def encode_batch(
        self, tokenizer: Any, texts: list[str], pairs: list[str] | None, max_length: int | None
    ) -> Arrays:
        if max_length is None:
            return _arrays(tokenizer(texts, pairs, padding=True))
        return _arrays(tokenizer(texts, pairs, padding="max_length", truncation=True, max_length=max_length))

    def encode_words(self, tokenizer: Any, words: list[str], pair: list[str] | None) -> Arrays:
        return _only_row(tokenizer(words, pair, is_split_into_words=True))


def _arrays(tensors: Mapping[str, trainref.Tensor]) -> dict[str, Array]:
    return {name: on_device(tensor).numpy() for name, tensor in tensors.items()}


def _only_row(tensors: Mapping[str, trainref.Tensor]) -> Arrays:
    return {name: row for name, (row,) in _arrays(tensors).items()}
