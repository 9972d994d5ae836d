"""BERT's tokenizer. The `tokenizers` library finds the pieces, and this lays them out as tensors."""

import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from trainref.storage import local_path
from trainref.tensor import Tensor, to_tensor
from trainref.text.inputs import Text, as_batch, checked_string
from trainref.text.lengths import Lengths, checked_lengths
from trainref.text.vocabulary import checked_vocabulary, read_folder, read_vocabulary

Texts = str | Iterable[str] | Iterable[Iterable[str]]


class BertTokenizer:
    """WordPiece as in BERT, from a vocab.txt or a mapping of tokens to ids.

    No call changes it, so threads and loader workers can share one.
    """

    def __init__(
        self,
        vocab_file: str | os.PathLike[str] | Mapping[str, int],
        do_lower_case: bool = True,
        *,
        unk_token: str = "[UNK]",
        sep_token: str = "[SEP]",
        pad_token: str = "[PAD]",
        cls_token: str = "[CLS]",
        mask_token: str = "[MASK]",
        tokenize_chinese_chars: bool = True,
        strip_accents: bool | None = None,
        model_max_length: int | None = None,
    ) -> None:
        library = _import_tokenizers()
        if isinstance(vocab_file, Mapping):
            source, self._vocabulary = "the vocabulary", checked_vocabulary(vocab_file)
        elif isinstance(vocab_file, str | os.PathLike):
            source, self._vocabulary = (
                os.fspath(vocab_file),
                read_vocabulary(local_path(vocab_file, "vocab_file")),
            )
        else:
            raise TypeError(f"vocab_file must be a path or a dict of ids, found {type(vocab_file).__name__}")
        self.all_special_tokens = [unk_token, sep_token, pad_token, cls_token, mask_token]
        if missing := [token for token in self.all_special_tokens if token not in self._vocabulary]:
            raise ValueError(
                f"{source} lacks the special tokens {missing}; add them, or name its own with unk_token, "
                "sep_token, pad_token, cls_token and mask_token"
            )
        self.unk_token, self.unk_token_id = unk_token, self._vocabulary[unk_token]
        self.sep_token, self.sep_token_id = sep_token, self._vocabulary[sep_token]
        self.pad_token, self.pad_token_id = pad_token, self._vocabulary[pad_token]
        self.cls_token, self.cls_token_id = cls_token, self._vocabulary[cls_token]
        self.mask_token, self.mask_token_id = mask_token, self._vocabulary[mask_token]
        self.model_max_length = model_max_length

        self._pieces = library.Tokenizer(library.models.WordPiece(self._vocabulary, unk_token=unk_token))
        self._pieces.normalizer = library.normalizers.BertNormalizer(
            handle_chinese_chars=tokenize_chinese_chars, strip_accents=strip_accents, lowercase=do_lower_case
        )
        self._pieces.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
        self._pieces.decoder = library.decoders.WordPiece()
        self._pieces.add_special_tokens(self.all_special_tokens)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], **overrides: Any) -> Self:
        """From a model's folder, as Hugging Face or PaddleNLP saves it. Keywords replace its settings."""
        vocabulary, arguments, kept_whole = read_folder(local_path(folder, "a tokenizer's folder"))
        tokenizer = cls(vocabulary, **(arguments | overrides))
        if added := sorted(kept_whole - {*tokenizer.all_special_tokens}):
            raise ValueError(f"{folder} has added tokens, which are not implemented: {added[:5]}")
        return tokenizer

    def __call__(
        self,
        text: Texts,
        text_pair: Texts | None = None,
        *,
        padding: bool | str = False,
        truncation: bool | str | None = None,
        max_length: int | None = None,
        is_split_into_words: bool = False,
        add_special_tokens: bool = True,
        return_token_type_ids: bool = True,
        return_attention_mask: bool = True,
        return_tensors: str | None = "pd",
    ) -> dict[str, Any]:
        """Return `input_ids`, `token_type_ids` and `attention_mask`: int64, [texts, tokens].

        They are Tensors on the current device, or NumPy arrays with `return_tensors="np"`. With None they
        are lists, which may differ in length, and one text gives one flat list.
        """
        if return_tensors not in ("pd", "np", None):
            raise ValueError(f"return_tensors must be 'pd' (Tensors), 'np' or None; found {return_tensors!r}")
        texts, is_batch = as_batch("text", text, is_split_into_words)
        pairs: list[Text | None] = [None] * len(texts)
        if text_pair is not None:
            pairs[:], pairs_are_batch = as_batch("text_pair", text_pair, is_split_into_words)
            if (len(pairs), pairs_are_batch) != (len(texts), is_batch):
                found = f"text is {_form(len(texts), is_batch)}, but text_pair is"
                raise ValueError(f"{found} {_form(len(pairs), pairs_are_batch)}")
        special = self.num_special_tokens_to_add(text_pair is not None) if add_special_tokens else 0
        lengths = checked_lengths(padding, truncation, max_length, self.model_max_length, special)

        rows = [self._segments(first, second, lengths) for first, second in zip(texts, pairs, strict=True)]
        width = lengths.width([len(first) + len(second) for first, second in rows])
        fields: dict[str, list[list[int]]] = {"input_ids": [], "token_type_ids": [], "attention_mask": []}
        for first, second in rows:
            gap = max(width - len(first) - len(second), 0)
            fields["input_ids"].append(first + second + [self.pad_token_id] * gap)
            fields["token_type_ids"].append([0] * len(first) + [1] * len(second) + [0] * gap)
            fields["attention_mask"].append([1] * (len(first) + len(second)) + [0] * gap)
        if not return_token_type_ids:
            del fields["token_type_ids"]
        if not return_attention_mask:
            del fields["attention_mask"]

        if return_tensors is None:
            return {name: lists if is_batch else lists[0] for name, lists in fields.items()}
        arrays = {name: _table(lists, width) for name, lists in fields.items()}
        return arrays if return_tensors == "np" else {name: to_tensor(each) for name, each in arrays.items()}

    def _segments(self, text: Text, pair: Text | None, lengths: Lengths) -> tuple[list[int], list[int]]:
        first, second = self._ids(text), [] if pair is None else self._ids(pair)
        keep_first, keep_second = lengths.kept(len(first), len(second))
        first, second = first[:keep_first], second[:keep_second]
        if not lengths.special:
            return first, second
        first = [self.cls_token_id, *first, self.sep_token_id]
        return first, [] if pair is None else [*second, self.sep_token_id]

    def _ids(self, text: Text) -> list[int]:
        # One text at a time: encode_batch starts a pool of threads, which a forked worker cannot use.
        encoding = self._pieces.encode(text, is_pretokenized=isinstance(text, list), add_special_tokens=False)
        return list(encoding.ids)

    def tokenize(self, text: str) -> list[str]:
        """Return the pieces of one text, with no special tokens added."""
        return list(self._pieces.encode(checked_string("text", text), add_special_tokens=False).tokens)

    def decode(self, token_ids: Tensor | Iterable[int], skip_special_tokens: bool = False) -> str:
        """Join one row of ids into text. What was lost, such as case and accents, stays lost."""
        return str(self._pieces.decode(self._checked_ids(token_ids), skip_special_tokens=skip_special_tokens))

    def batch_decode(
        self, sequences: Tensor | Iterable[Iterable[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        rows = sequences.numpy() if isinstance(sequences, Tensor) else sequences
        return [self.decode(row, skip_special_tokens) for row in rows]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Return one token's id, or a list for several. An unknown token gets `unk_token_id`."""
        if isinstance(tokens, str):
            return self._vocabulary.get(tokens, self.unk_token_id)
        return [self._vocabulary.get(checked_string("a token", each), self.unk_token_id) for each in tokens]

    def convert_ids_to_tokens(self, ids: int | Tensor | Iterable[int]) -> Any:
        """Return one id's token, or a list for a row of ids."""
        tokens = [self._pieces.id_to_token(index) for index in self._checked_ids(ids)]
        return tokens[0] if isinstance(ids, numbers.Integral) else tokens

    def _checked_ids(self, ids: Any) -> list[int]:
        if isinstance(ids, Tensor):
            ids = ids.numpy()
        row = np.asarray(list(ids) if isinstance(ids, Iterable) and not isinstance(ids, np.ndarray) else ids)
        if row.ndim > 1:
            raise ValueError(f"expected one row of ids, found shape {list(row.shape)}; see batch_decode")
        if row.size and row.dtype.kind not in "iu":
            raise TypeError(f"ids must be integers; found {row.dtype}")
        found: list[int] = row.reshape(-1).tolist()
        # The library would silently skip them.
        if unknown := [index for index in found if not 0 <= index < len(self)]:
            raise ValueError(f"the id {unknown[0]} is not in the vocabulary, which has 0 to {len(self) - 1}")
        return found

    def num_special_tokens_to_add(self, pair: bool = False) -> int:
        return 3 if pair else 2

    def get_vocab(self) -> dict[str, int]:
        return dict(self._vocabulary)

    @property
    def vocab_size(self) -> int:
        return len(self._vocabulary)

    def __len__(self) -> int:
        return self.vocab_size


def _import_tokenizers() -> Any:
    advice = 'run: pip install "tokenizers<1"'
    try:
        import tokenizers
    except ModuleNotFoundError as error:
        if error.name != "tokenizers":
            raise
        raise ModuleNotFoundError(
            f"BertTokenizer needs the tokenizers library; {advice}", name="tokenizers"
        ) from None
    if not hasattr(tokenizers.Tokenizer, "encode"):
        raise ImportError(f"BertTokenizer does not support tokenizers 1; {advice}", name="tokenizers")
    return tokenizers


def _form(count: int, is_batch: bool) -> str:
    return f"a batch of {count}" if is_batch else "one text"


def _table(rows: list[list[int]], width: int) -> Any:
    lengths = {len(row) for row in rows} or {width}
    if len(lengths) > 1:
        raise ValueError(
            f"the texts have from {min(lengths)} to {max(lengths)} tokens, so they make no tensor; "
            "pass padding=True, or return_tensors=None for lists"
        )
    return np.array(rows, np.int64).reshape(len(rows), *lengths)
