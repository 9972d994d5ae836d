"""A BERT tokenizer on regular expressions, which shares no code with the suite's own."""

import re
import string
import unicodedata

from trainconform.backend import TextPart


class PlainText(TextPart):
    longest_word = 200

    def build(self, vocab_file, lower_case):
        tokens = vocab_file.read_text(encoding="utf-8").split()
        return {"ids": {token: index for index, token in enumerate(tokens)}, "lower": lower_case}

    def clean(self, text):
        return "".join(c for c in text if c.isspace() or not unicodedata.category(c).startswith("C"))

    def lower(self, text):
        return text.lower()

    def strip_accents(self, text):
        return re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text))

    def is_punctuation(self, character):
        return character in string.punctuation or unicodedata.category(character)[0] == "P"

    def is_ideograph(self, character):
        return "\u4e00" <= character <= "\u9fff"

    def split(self, text):
        return text.split()

    def words(self, tokenizer, text):
        text = self.clean(text)
        if tokenizer["lower"]:
            text = self.strip_accents(self.lower(text))
        return self.split(
            "".join(f" {c} " if self.is_punctuation(c) or self.is_ideograph(c) else c for c in text)
        )

    def choose(self, fitting):
        return max(fitting, key=len)

    def mark(self, pieces):
        return "##" if pieces else ""

    def stuck(self, pieces):
        return ["[UNK]"]

    def pieces(self, tokenizer, word):
        if len(word) > self.longest_word:
            return ["[UNK]"]
        pieces = []
        while word:
            starts = [word[: size + 1] for size in range(len(word))]
            fitting = [start for start in starts if self.mark(pieces) + start in tokenizer["ids"]]
            if not fitting:
                return self.stuck(pieces)
            pieces.append(self.mark(pieces) + self.choose(fitting))
            word = word.removeprefix(self.choose(fitting))
        return pieces

    def tokenize(self, tokenizer, text):
        return [piece for word in self.words(tokenizer, text) for piece in self.pieces(tokenizer, word)]

    def tokenize_words(self, tokenizer, words):
        return [piece for word in words for piece in self.tokenize(tokenizer, word)]

    def budget(self, max_length, is_pair):
        return max_length - 2 - is_pair

    def shares(self, first, second, budget):
        """The first text keeps an odd token, as in BERT's own code and unlike the reference."""
        kept = min(first, max(budget - second, (budget + 1) // 2))
        return kept, budget - kept

    def cut(self, tokens, count):
        return tokens[:count]

    def truncate(self, first, second, max_length):
        if max_length is None:
            return first, second
        one, two = self.shares(len(first), len(second or ()), self.budget(max_length, second is not None))
        return self.cut(first, one), second and self.cut(second, two)

    def frame(self, first, second):
        return ["[CLS]", *first, "[SEP]"], [] if second is None else [*second, "[SEP]"]

    def segments(self, first, second):
        return [0] * len(first) + [1] * len(second)

    def id_of(self, tokenizer, token):
        return tokenizer["ids"][token]

    def row(self, tokenizer, first, second, max_length):
        first, second = self.frame(*self.truncate(first, second, max_length))
        ids = [self.id_of(tokenizer, token) for token in first + second]
        return {
            "input_ids": ids,
            "token_type_ids": self.segments(first, second),
            "attention_mask": [1] * len(ids),
        }

    def text_row(self, tokenizer, text, pair, max_length):
        second = None if pair is None else self.tokenize(tokenizer, pair)
        return self.row(tokenizer, self.tokenize(tokenizer, text), second, max_length)

    def width(self, lengths, max_length):
        return max_length or max(lengths)

    def fillers(self, tokenizer, row):
        return {"input_ids": tokenizer["ids"]["[PAD]"], "token_type_ids": 0, "attention_mask": 0}

    def pad(self, values, filler, width):
        return values + [filler] * (width - len(values))

    def encode(self, tokenizer, text, pair, max_length):
        return self.text_row(tokenizer, text, pair, max_length)

    def encode_words(self, tokenizer, words, pair):
        second = None if pair is None else self.tokenize_words(tokenizer, pair)
        return self.row(tokenizer, self.tokenize_words(tokenizer, words), second, None)

    def encode_batch(self, tokenizer, texts, pairs, max_length):
        both = zip(texts, pairs or [None] * len(texts), strict=True)
        rows = [self.text_row(tokenizer, text, pair, max_length) for text, pair in both]
        width = self.width([len(row["input_ids"]) for row in rows], max_length)
        return {
            name: [self.pad(row[name], self.fillers(tokenizer, row)[name], width) for row in rows]
            for name in rows[0]
        }
