import json
import re

import pytest

from trainref.text import BertTokenizer


@pytest.fixture
def path(tmp_path, tokens):
    (tmp_path / "vocab.txt").write_text("\n".join(tokens), encoding="utf-8")
    return tmp_path / "vocab.txt"


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", " \t\n"])
@pytest.mark.parametrize("end", ["", "\n", "\r\n\r\n"])
def test_a_file_as_any_editor_saves_it(path, tokens, start, between, end):
    tokens = [*tokens, "\u2028", "##\u2028", "\u2029", "\x85", "\x0c", "\x1c", "\u3000", "#", '"', "\xa0"]
    path.write_bytes((start + between.join(tokens) + end).encode())
    assert BertTokenizer(path).get_vocab() == {token: index for index, token in enumerate(tokens)}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"a\nb\na\n", "line 3 repeats the token 'a' of line 1"),
        (b"a\n\nb\n", "line 2 is blank"),
        (b"a\t12\n", r"line 1 is 'a\t12'; expected one token a line"),
        (b"[PAD]\n[UNK]\n[SEP]\n", "lacks the special tokens ['[CLS]', '[MASK]']"),
        (b"\n", "is empty"),
        ("[PAD]".encode("utf-16"), "is not UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_flaw(path, content, words):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(words)) as caught:
        BertTokenizer(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("mapping", "words"),
    [
        ({"a": 0, "b": 0}, "'a' and 'b' both have the id 0"),
        ({"a": 0, "b": 2}, "count from 0; found 'b': 2"),
        ({0: "a"}, "each token to an integer id"),
        (["a"], "a path or a dict"),
    ],
)
def test_a_bad_mapping_says_why(mapping, words):
    with pytest.raises((TypeError, ValueError), match=words):
        BertTokenizer(mapping)


def test_a_folders_settings_apply_unless_overridden(path):
    config = {"do_lower_case": False, "model_max_length": 3, "unk_token": {"content": "."}}
    path.with_name("tokenizer_config.json").write_text(json.dumps(config))
    tokenizer = BertTokenizer.from_pretrained(path.parent)
    assert (tokenizer.tokenize("Cat zebra"), tokenizer.model_max_length) == (["Cat", "."], 3)
    assert BertTokenizer.from_pretrained(path.parent, do_lower_case=True).tokenize("Cat") == ["cat"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("tokenizer_config.json", '{"padding_side": "left"}', "sets padding_side to 'left'"),
        ("tokenizer_config.json", "{", "is not JSON"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("added_tokens.json", '{"<new>": 14}', "added tokens, which are not implemented: ['<new>']"),
    ],
)
def test_a_folder_that_would_give_other_ids_is_refused(path, name, content, words):
    path.with_name(name).write_text(content)
    with pytest.raises(ValueError, match=re.escape(words)):
        BertTokenizer.from_pretrained(path.parent)


def test_a_lone_tokenizer_json_gives_its_own_settings(tmp_path):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "Cat"]
    model = {"continuing_subword_prefix": "##", "vocab": {token: index for index, token in enumerate(tokens)}}
    whole = {"model": model, "normalizer": {"type": "BertNormalizer", "lowercase": False}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole))
    assert BertTokenizer.from_pretrained(tmp_path).tokenize("Cat") == ["Cat"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(whole | {"pre_tokenizer": {"type": "Whitespace"}}))
    with pytest.raises(ValueError, match="has the pre_tokenizer Whitespace"):
        BertTokenizer.from_pretrained(tmp_path)


def test_a_wrong_path_says_what_is_due(tmp_path):
    with pytest.raises(IsADirectoryError, match="from_pretrained"):
        BertTokenizer(tmp_path)
    with pytest.raises(FileNotFoundError, match="has no vocab"):
        BertTokenizer.from_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="nothing is downloaded"):
        BertTokenizer.from_pretrained("bert-base-uncased")
