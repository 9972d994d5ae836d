"""The reference's tokenizer and the suite's plain WordPiece, beside bert-base-uncased's own."""

import unicodedata
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainconform.clauses.text.wordpiece import SPECIAL, WordPiece, layouts
from trainref.text import BertTokenizer

pytestmark = pytest.mark.transformers

MODEL = "google-bert/bert-base-uncased"
TEXTS = {
    "plain": "He wasn't a puppeteer; he's unaffable (and owes $1,234.50).",
    "accents": "Café NAÏVE Ångström cafe\u0301 İstanbul Straße Việt ΟΔΥΣΣΕΥΣ ﬁne",
    "CJK": "中文和English混合。日本語のテキスト、ガ 한국어 \U00020000\uf900",
    "emoji": "ok👍 👩\u200d👩\u200d👧 ❤\ufe0f 🇫🇷 ☃ a😀b",
    "control characters": "a\x00b\x07c\x7f d\u200be\u00adf\ufeff\ufffd g\x0bh\x0ci\x1cj\x85k",
    "spaces": " a\tb\r\nc\xa0d\u2028e\u2029f\u3000g ",
    "long words": " ".join(["a" * 100, "a" * 101, "é" * 100, "ab" * 5000]),
    "special tokens": "[CLS] a[MASK]b [SEP][PAD] [UNK] [mask] [unused1] ##ing",
    "empty": "",
    "blank": " \n",
}


def is_settled(character):
    """The tokenizers library's tables are of another Unicode version than Python's. Both agree on these."""
    return unicodedata.ucd_3_2_0.category(character) == unicodedata.category(character)


characters = st.characters(exclude_categories=["Cs", "Cn", "Co"]).filter(is_settled)
fragments = st.sampled_from(
    [*SPECIAL, " ", " ", "##", "The", "playing", "unaffable", "é", "中", "😀", "a" * 50]
)
texts = st.lists(characters | fragments, max_size=20).map("".join)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=500)


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import hf_hub_download

    try:
        paths = [
            hf_hub_download(MODEL, name) for name in ("tokenizer_config.json", "tokenizer.json", "vocab.txt")
        ]
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    return Path(paths[0]).parent


@pytest.fixture(scope="module")
def real(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def ours(folder):
    return BertTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def plain(real):
    return WordPiece(real.get_vocab())


def expect_agreement(real, ours, plain, text):
    due = dict(real(text))
    assert ours(text, return_tensors=None) == due
    assert plain.tokenize(text) == real.tokenize(text) == ours.tokenize(text)
    for skip in (False, True):
        assert ours.decode(due["input_ids"], skip) == real.decode(due["input_ids"], skip_special_tokens=skip)
    words = text.split(" ")
    due = dict(real(words, is_split_into_words=True))
    assert ours(words, is_split_into_words=True, return_tensors=None) == due
    assert real.convert_tokens_to_ids(plain.tokenize(text)) == due["input_ids"][1:-1]


@pytest.mark.parametrize("kind", TEXTS)
def test_hard_texts(real, ours, plain, kind):
    expect_agreement(real, ours, plain, TEXTS[kind])


@seeded
@given(text=texts)
def test_any_text(real, ours, plain, text):
    expect_agreement(real, ours, plain, text)


@seeded
@given(
    rows=st.lists(st.tuples(texts, texts), min_size=1, max_size=3),
    has_pairs=st.booleans(),
    padding=st.sampled_from(["longest", "max_length"]),
    max_length=st.integers(3, 24),
)
def test_any_batch(real, ours, plain, rows, has_pairs, padding, max_length):
    firsts, seconds = map(list, zip(*rows, strict=True))
    batch = (firsts, seconds if has_pairs else None)
    options = {"padding": padding, "truncation": True, "max_length": max_length}
    due = dict(real(*batch, **options))
    assert {name: each.numpy().tolist() for name, each in ours(*batch, **options).items()} == due
    for (first, second), ids, *others in zip(rows, *due.values(), strict=True):
        right = layouts(plain.tokenize(first), plain.tokenize(second) if has_pairs else None, max_length)
        padded = [row.padded(len(ids)) for row in right]
        assert [real.convert_ids_to_tokens(ids), *others] in [[r.tokens, r.segments, r.mask] for r in padded]


@pytest.mark.parametrize("truncation", ["only_first", "only_second"])
def test_cutting_one_text_of_a_pair(real, ours, truncation):
    pair, options = ("a b c d e", "f g h i"), {"truncation": truncation, "max_length": 9}
    assert ours(*pair, **options, return_tensors=None) == dict(real(*pair, **options))


@pytest.mark.parametrize(("first", "second"), [("a", ""), ("", "b"), ("", "")])
def test_an_empty_text_of_a_pair_counts_as_in_a_real_batch(real, ours, plain, first, second):
    due = {name: row for name, (row,) in real([first], [second]).items()}
    assert ours(first, second, return_tensors=None) == due
    row = next(layouts(plain.tokenize(first), plain.tokenize(second)))
    assert (real.convert_tokens_to_ids(row.tokens), row.segments) == (due["input_ids"], due["token_type_ids"])
    # Outside a batch, the real one drops an empty second text. So the suite grades none.
    assert (dict(real(first, second)) == due) == bool(second)


def test_both_forms_of_a_models_folder_are_read(real, ours, tmp_path):
    real.save_pretrained(tmp_path)
    assert not (tmp_path / "vocab.txt").exists()
    for tokenizer in (ours, BertTokenizer.from_pretrained(tmp_path)):
        assert (tokenizer.get_vocab(), tokenizer.model_max_length) == (real.get_vocab(), 512)
        assert tokenizer.tokenize(TEXTS["accents"]) == real.tokenize(TEXTS["accents"])
