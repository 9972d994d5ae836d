"""Checks a call's padding and truncation arguments, and computes the row lengths that follow from them.

The `tokenizers` library keeps these as state of its tokenizer, which calls from two threads would share.
"""

from dataclasses import dataclass

from trainref.arguments import integer

_PADDING = ("do_not_pad", "longest", "max_length")
_TRUNCATION = ("do_not_truncate", "longest_first", "only_first", "only_second")


@dataclass(frozen=True)
class Lengths:
    padding: str
    truncation: str
    limit: int | None
    special: int
    """How many special tokens a row gets."""

    def kept(self, first: int, second: int) -> tuple[int, int]:
        """How many tokens stay, of a text and its pair with these counts."""
        if self.limit is None or first + second + self.special <= self.limit:
            return first, second
        available = self.limit - self.special
        if self.truncation == "do_not_truncate":
            raise ValueError(
                f"a text has {first + second + self.special} tokens, and the limit is {self.limit}; "
                "pass truncation=True or a larger max_length"
            )
        if self.truncation == "longest_first":
            # As in the tokenizers library, the odd token stays with the longer text, or the second of equals.
            shorter = min(first, second, available // 2)
            return (shorter, available - shorter) if first <= second else (available - shorter, shorter)
        other = second if self.truncation == "only_first" else first
        if other >= available:
            raise ValueError(
                f"truncation={self.truncation!r} would leave nothing of the text that it cuts: the other has "
                f"{other} tokens, and max_length={self.limit} has room for {available}"
            )
        return (available - other, other) if self.truncation == "only_first" else (other, available - other)

    def width(self, lengths: list[int]) -> int:
        """What rows of these lengths are padded to; 0 for no padding."""
        if self.padding == "max_length" and self.limit is not None:
            return self.limit
        return max(lengths, default=0) if self.padding == "longest" else 0


def checked_lengths(
    padding: bool | str,
    truncation: bool | str | None,
    max_length: int | None,
    default: int | None,
    special: int,
) -> Lengths:
    padding = _choice("padding", padding, _PADDING)
    if truncation is None:
        # PaddleNLP and Hugging Face both take a lone max_length as a wish to truncate.
        truncation = max_length is not None and padding == "do_not_pad"
    truncation = _choice("truncation", truncation, _TRUNCATION)
    if max_length is None and (padding == "max_length" or truncation != "do_not_truncate"):
        if default is None:
            option = "padding='max_length'" if padding == "max_length" else "truncation"
            raise ValueError(f"{option} needs max_length, since this tokenizer has no model_max_length")
        max_length = default
    if max_length is not None and integer("max_length", max_length, low=0) < special:
        raise ValueError(f"max_length is {max_length}, but the special tokens alone take {special}")
    return Lengths(padding, truncation, max_length, special)


def _choice(name: str, value: bool | str, choices: tuple[str, ...]) -> str:
    if isinstance(value, bool):
        return choices[value]
    if value not in choices:
        raise ValueError(f"{name} must be True, False or one of {', '.join(choices)}; found {value!r}")
    return value
