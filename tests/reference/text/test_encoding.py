import re

import numpy as np
import pytest

import trainref
from trainref.text import BertTokenizer


def test_a_batch_of_pairs_gives_tensors_on_the_current_device(tokenizer):
    batch = tokenizer(["Cats.", "zebra"], ["a", "b"], padding=True)
    assert {name: tensor.numpy().tolist() for name, tensor in batch.items()} == {
        "input_ids": [[1, 8, 9, 13, 2, 5, 2], [1, 0, 2, 6, 2, 4, 4]],
        "token_type_ids": [[0, 0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0, 0]],
        "attention_mask": [[1] * 7, [1] * 5 + [0, 0]],
    }
    for tensor in batch.values():
        assert (tensor.dtype, tensor.place) == (trainref.int64, trainref.to_tensor([1]).place)


@pytest.mark.parametrize(
    ("texts", "options", "rows"),
    [
        (["a"], {}, ["[CLS] a [SEP]"]),
        ([""], {}, ["[CLS] [SEP]"]),
        (["a", ""], {}, ["[CLS] a [SEP] [SEP]"]),
        ([[]], {"padding": True}, []),
        ([[]], {"is_split_into_words": True}, ["[CLS] [SEP]"]),
        ([np.array(["a", "b"])], {}, ["[CLS] a [SEP]", "[CLS] b [SEP]"]),
        ([("Cats", "a"), ["b"]], {"is_split_into_words": True}, ["[CLS] cats a [SEP] b [SEP]"]),
        (
            [[["a"], []]],
            {"is_split_into_words": True, "padding": True},
            ["[CLS] a [SEP]", "[CLS] [SEP] [PAD]"],
        ),
        (["a[MASK]b"], {"add_special_tokens": False}, ["a [MASK] b"]),
        (["a b c"], {"max_length": np.int64(3)}, ["[CLS] a [SEP]"]),
        (["a b c"], {"max_length": 2}, ["[CLS] [SEP]"]),
        (["a b c"], {"max_length": 2, "add_special_tokens": False}, ["a b"]),
        (["a"], {"max_length": 4, "padding": "max_length"}, ["[CLS] a [SEP] [PAD]"]),
        (["a b", "c c c"], {"max_length": 7, "truncation": "only_first"}, ["[CLS] a [SEP] c c c [SEP]"]),
        (["a b c", "c c"], {"max_length": 7, "truncation": "only_second"}, ["[CLS] a b c [SEP] c [SEP]"]),
    ],
)
def test_forms_of_input(tokenizer, texts, options, rows):
    assert tokenizer.batch_decode(tokenizer(*texts, **options)["input_ids"]) == rows


def test_forms_of_output(tokenizer):
    bare = {"return_token_type_ids": False, "return_attention_mask": False, "return_tensors": None}
    assert tokenizer("a", **bare) == {"input_ids": [1, 5, 2]}
    assert tokenizer(["a", ""], **bare) == {"input_ids": [[1, 5, 2], [1, 2]]}
    ids = tokenizer("a", return_tensors="np")["input_ids"]
    assert (type(ids), ids.shape, ids.dtype) == (np.ndarray, (1, 3), np.int64)


def test_the_models_limit_is_the_default_only_where_one_is_needed(vocabulary):
    tokenizer = BertTokenizer(vocabulary, model_max_length=4)
    assert tokenizer("a b c", truncation=True)["input_ids"].shape[1] == 4
    assert tokenizer("", padding="max_length")["input_ids"].shape[1] == 4
    assert tokenizer("a b c")["input_ids"].shape[1] == 5


@pytest.mark.parametrize(
    ("options", "pieces"),
    [({}, "cat cafe"), ({"do_lower_case": False}, "Cat café"), ({"strip_accents": False}, "cat café")],
)
def test_case_and_accents(vocabulary, options, pieces):
    assert BertTokenizer(vocabulary, **options).tokenize("Cat café") == pieces.split()


def test_decoding(tokenizer):
    (ids,) = tokenizer("Cats.")["input_ids"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "cats."
    assert tokenizer.convert_ids_to_tokens(ids) == ["[CLS]", "cat", "##s", ".", "[SEP]"]
    assert (tokenizer.convert_ids_to_tokens(8), tokenizer.convert_tokens_to_ids("cat")) == ("cat", 8)
    assert tokenizer.convert_tokens_to_ids(["##s", "zebra"]) == [9, tokenizer.unk_token_id]
    assert tokenizer.decode([]) == ""


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        ([["a", "a b"]], {}, "from 3 to 4 tokens, so they make no tensor; pass padding=True"),
        (["a"], {"max_length": 1}, "max_length is 1, but the special tokens alone take 2"),
        (["a", "b"], {"max_length": 2}, "alone take 3"),
        (["a"], {"max_length": 8.0}, "max_length must be an integer"),
        (["a"], {"truncation": True}, "truncation needs max_length"),
        (["a"], {"padding": "max_length"}, "padding='max_length' needs max_length"),
        (["a b"], {"padding": "max_length", "max_length": 3}, "4 tokens, and the limit is 3"),
        (["a", "b c"], {"truncation": "only_first", "max_length": 5}, "the other has 2 tokens"),
        (["a"], {"padding": "left"}, "padding must be True, False or one of"),
        (["a"], {"return_tensors": "pt"}, "found 'pt'"),
        ([["a", "b"], ["c"]], {}, "a batch of 2, but text_pair is a batch of 1"),
        (["a", ["c"]], {}, "one text, but text_pair is a batch of 1"),
        ([["a", float("nan")]], {}, "text[1] must be a string; found nan"),
        ([[["a", "b"]]], {}, "pass is_split_into_words=True"),
        (["a b"], {"is_split_into_words": True}, "text must be a list of words"),
        ([b"a"], {}, "found b'a'"),
        ([None], {}, "found None"),
        (["a\udc80"], {}, "lone surrogate at 1"),
    ],
)
def test_a_bad_call_says_why(tokenizer, texts, options, words):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        tokenizer(*texts, **options)


@pytest.mark.parametrize(
    ("ids", "words"), [([-100], "id -100"), ([14], "0 to 13"), ([[1]], "batch_decode"), ([1.0], "integers")]
)
def test_bad_ids_are_not_skipped(tokenizer, ids, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tokenizer.decode(ids)
