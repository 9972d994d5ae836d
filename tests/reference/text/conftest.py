import pytest

from trainref.text import BertTokenizer


@pytest.fixture
def tokens():
    return [
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "[PAD]",
        "a",
        "b",
        "c",
        "cat",
        "##s",
        "Cat",
        "cafe",
        "café",
        ".",
    ]


@pytest.fixture
def vocabulary(tokens):
    return {token: index for index, token in enumerate(tokens)}


@pytest.fixture
def tokenizer(vocabulary):
    return BertTokenizer(vocabulary)
