"""Faulty tokenizers."""

import string
import unicodedata

from faulty.registry import fails
from plain import PlainText


@fails("text.pre-split", "words of several pieces")
class TakesWordsForTokens(PlainText):
    def tokenize_words(self, tokenizer, words):
        return [word if word in tokenizer["ids"] else "[UNK]" for word in words]


@fails("text.pre-split", "words that are in the vocabulary")
class GluesTheWords(PlainText):
    def tokenize_words(self, tokenizer, words):
        return self.tokenize(tokenizer, "".join(words))


@fails("text.pre-split", "neighbours that would make one word")
class MergesNeighbours(PlainText):
    def tokenize_words(self, tokenizer, words):
        return self.tokenize(tokenizer, " ".join(words).replace(" s ", "s "))


@fails("text.pre-split", "words of several pieces")
class KeepsOnlyFirstPieces(PlainText):
    def tokenize_words(self, tokenizer, words):
        return [self.tokenize(tokenizer, word)[0] for word in words]


@fails("text.pre-split", "capitals")
class SkipsNormalizingWords(PlainText):
    def tokenize_words(self, tokenizer, words):
        return [piece for word in words for piece in self.pieces(tokenizer, word)]


@fails("text.pre-split", "words of several pieces")
class ForgetsTheHashes(PlainText):
    def mark(self, pieces):
        return ""


@fails("text.pre-split", "more than one way to split")
class TakesTheShortestPiece(PlainText):
    def choose(self, fitting):
        return min((start for start in fitting if len(start) > 3), key=len, default=fitting[-1])


@fails("text.pre-split", "an unknown word")
class DropsUnknownWords(PlainText):
    def stuck(self, pieces):
        return []


@fails("text.pre-split", "it raised KeyError")
class RaisesOnUnknownWords(PlainText):
    def stuck(self, pieces):
        raise KeyError("no such piece")


@fails("text.pre-split", "a word whose end is unknown")
class KeepsTheKnownStart(PlainText):
    def stuck(self, pieces):
        return [*pieces, "[UNK]"]


@fails("text.pre-split", "capitals")
class LowersOnlyAscii(PlainText):
    def lower(self, text):
        return text.encode().lower().decode()


@fails("text.pre-split", "accents")
class KeepsAccents(PlainText):
    def strip_accents(self, text):
        return text


@fails("text.pre-split", "punctuation inside words")
class SplitsOnlyAtAsciiPunctuation(PlainText):
    def is_punctuation(self, character):
        return character in string.punctuation


@fails("text.pre-split", "punctuation inside words")
class TakesDollarForALetter(PlainText):
    def is_punctuation(self, character):
        return unicodedata.category(character)[0] == "P"


@fails("text.pre-split", "Chinese characters")
class JoinsIdeographs(PlainText):
    def is_ideograph(self, character):
        return False


@fails("text.pre-split", "250 letters")
class SplitsAnyLongWord(PlainText):
    longest_word = 10**6


@fails("text.pre-split", "250 letters")
class GivesUpOnShortWords(PlainText):
    longest_word = 32


@fails("text.pre-split", "a pair")
class DropsThePairOfWords(PlainText):
    def encode_words(self, tokenizer, words, pair):
        return super().encode_words(tokenizer, words, None)


@fails("text.pre-split", "a cased tokenizer")
class AlwaysLowers(PlainText):
    def build(self, vocab_file, lower_case):
        return super().build(vocab_file, True)


@fails("text.padding", "a cased tokenizer")
class AlwaysStripsAccents(PlainText):
    def words(self, tokenizer, text):
        return super().words(tokenizer, self.strip_accents(text))


@fails("text.padding", "'id 101'")
class AssumesBertsIds(PlainText):
    def id_of(self, tokenizer, token):
        return {"[CLS]": 101, "[SEP]": 102}.get(token, tokenizer["ids"][token])


@fails("text.padding", "odd spaces")
class SplitsOnlyAtBlanks(PlainText):
    def split(self, text):
        return text.split(" ")


@fails("text.padding", "control characters")
class KeepsControlCharacters(PlainText):
    def clean(self, text):
        return text


@fails("text.padding", "an empty text")
class GivesNothingForNoText(PlainText):
    def frame(self, first, second):
        return super().frame(first, second) if first else ([], [])


@fails("text.padding", "a pair")
class OmitsTheLastSeparator(PlainText):
    def frame(self, first, second):
        return ["[CLS]", *first, "[SEP]"], second or []


@fails("text.padding", "sat' token_type_ids")
class HasOneSegment(PlainText):
    def segments(self, first, second):
        return [0] * len(first + second)


@fails("text.padding", "sat' token_type_ids")
class StartsTheSecondSegmentEarly(PlainText):
    def segments(self, first, second):
        return super().segments(first[:-1], [first[-1], *second]) if second else [0] * len(first)


@fails("text.padding", "one text is too long")
class NeverTruncates(PlainText):
    def cut(self, tokens, count):
        return tokens


@fails("text.padding", "one text is too long")
class LeavesNoRoomForSpecialTokens(PlainText):
    def budget(self, max_length, is_pair):
        return max_length


@fails("text.padding", "the first text of a pair is long")
class ForgetsThePairsSeparator(PlainText):
    def budget(self, max_length, is_pair):
        return max_length - 2


@fails("text.padding", "one text is too long")
class CutsTheStart(PlainText):
    def cut(self, tokens, count):
        return tokens[-count:]


@fails("text.padding", "one text is too long")
class CutsOffTheSeparator(PlainText):
    def row(self, tokenizer, first, second, max_length):
        whole = super().row(tokenizer, first, second, None)
        return {name: values[:max_length] for name, values in whole.items()}


@fails("text.padding", "the cut falls inside a word")
class CutsWholeWords(PlainText):
    def cut(self, tokens, count):
        while count < len(tokens) and tokens[count].startswith("##"):
            count -= 1
        return tokens[:count]


@fails("text.padding", "the second text of a pair is long")
class CutsOnlyTheFirst(PlainText):
    def shares(self, first, second, budget):
        return max(budget - second, 0), min(second, budget)


@fails("text.padding", "the first text of a pair is long")
class GivesEachHalf(PlainText):
    def shares(self, first, second, budget):
        return (budget // 2, budget // 2) if second else (budget, 0)


@fails("text.padding", "both texts of a pair are long,")
class TakesAllFromTheLonger(PlainText):
    def shares(self, first, second, budget):
        shorter = min(first, second, budget)
        return (shorter, budget - shorter) if first < second else (budget - shorter, shorter)


@fails("text.padding", "an odd number of tokens fits")
class WastesTheOddToken(PlainText):
    def shares(self, first, second, budget):
        return (
            (budget // 2, budget // 2)
            if min(first, second) > budget / 2
            else super().shares(first, second, budget)
        )


@fails("text.padding", "shorter than the limit")
class PadsUnasked(PlainText):
    def encode(self, tokenizer, text, pair, max_length):
        batch = self.encode_batch(tokenizer, [text], pair and [pair], max_length)
        return {name: rows[0] for name, rows in batch.items()}


@fails("text.padding", "row 0, the tokens of input_ids")
class PadsWithZero(PlainText):
    def fillers(self, tokenizer, row):
        return dict.fromkeys(row, 0)


@fails("text.padding", "row 0, attention_mask")
class AttendsToPadding(PlainText):
    def fillers(self, tokenizer, row):
        return super().fillers(tokenizer, row) | {"attention_mask": 1}


@fails("text.padding", "row 0, token_type_ids")
class PadsInTheLastSegment(PlainText):
    def fillers(self, tokenizer, row):
        return super().fillers(tokenizer, row) | {"token_type_ids": row["token_type_ids"][-1]}


@fails("text.padding", "a batch of texts, padded to the longest")
class PadsOnTheLeft(PlainText):
    def pad(self, values, filler, width):
        return [filler] * (width - len(values)) + values


@fails("text.padding", "a batch of texts, padded to the longest")
class PadsToTheFirstRow(PlainText):
    def width(self, lengths, max_length):
        return max_length or lengths[0]


@fails("text.padding", "padded to 20")
class PadsOnlyToTheLongest(PlainText):
    def width(self, lengths, max_length):
        return max(lengths)


@fails("text.padding", "padded to 7")
class PadsButDoesNotTruncate(PlainText):
    def encode_batch(self, tokenizer, texts, pairs, max_length):
        whole = super().encode_batch(tokenizer, texts, pairs, None)
        fillers = self.fillers(tokenizer, None)
        return {
            name: [self.pad(row, fillers[name], max_length or 0) for row in rows]
            for name, rows in whole.items()
        }


@fails("text.padding", "a batch of texts, padded to the longest")
class SortsItsBatch(PlainText):
    def encode_batch(self, tokenizer, texts, pairs, max_length):
        return super().encode_batch(tokenizer, sorted(texts, key=len), pairs, max_length)


@fails("text.padding", "expected 3 rows")
class DropsTheLastText(PlainText):
    def encode_batch(self, tokenizer, texts, pairs, max_length):
        whole = super().encode_batch(tokenizer, texts, pairs, max_length)
        return {name: rows[:-1] for name, rows in whole.items()}


@fails("text.padding", "after a call with both")
class RemembersTheBatchsLimit(PlainText):
    def encode_batch(self, tokenizer, texts, pairs, max_length):
        tokenizer["limit"] = max_length
        return super().encode_batch(tokenizer, texts, pairs, max_length)

    def encode(self, tokenizer, text, pair, max_length):
        return super().encode(tokenizer, text, pair, max_length or tokenizer.get("limit"))
