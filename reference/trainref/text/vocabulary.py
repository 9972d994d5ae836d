"""Reads a vocabulary and a model folder's settings. A wrong id would go unnoticed, so doubts are errors."""

import json
import numbers
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_SPECIAL = ("unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# Each with its name in the normalizer of a tokenizer.json.
_SWITCHES = {
    "do_lower_case": "lowercase",
    "tokenize_chinese_chars": "handle_chinese_chars",
    "strip_accents": "strip_accents",
}
_STAGES = {"normalizer": "BertNormalizer", "pre_tokenizer": "BertPreTokenizer"}
# Settings that change the ids, each with the one value that BertTokenizer implements.
_FIXED = {"do_basic_tokenize": True, "padding_side": "right", "truncation_side": "right"}
# Both libraries write 1e30 for "no limit".
_NO_LIMIT = 10**20


def read_vocabulary(path: Path) -> dict[str, int]:
    """One token a line; its id is the line's number, from 0."""
    if path.is_dir():
        raise IsADirectoryError(
            f"{path} is a folder: give its vocab.txt, or use BertTokenizer.from_pretrained"
        )
    # Not splitlines() or a bare strip(): real vocabularies have U+2028 and the like as tokens.
    tokens = [line.strip(" \t") for line in _read_text(path).rstrip(" \t\n").split("\n")]
    if tokens == [""]:
        raise ValueError(f"{path} is empty")
    vocabulary: dict[str, int] = {}
    for index, token in enumerate(tokens):
        if not token:
            problem = "is blank; delete it, or write a name such as [unused] there to keep the later ids"
        elif " " in token or "\t" in token:
            problem = f"is {token[:60]!r}; expected one token a line, with no spaces in it"
        elif token in vocabulary:
            problem = f"repeats the token {token!r} of line {vocabulary[token] + 1}; a token has one id"
        else:
            vocabulary[token] = index
            continue
        raise ValueError(f"{path}: line {index + 1} {problem}")
    return vocabulary


def checked_vocabulary(mapping: Mapping[str, int]) -> dict[str, int]:
    """A copy. Its ids are 0 to n - 1, so that its size is the size of the embedding table."""
    owners: dict[int, str] = {}
    for token, index in mapping.items():
        if not isinstance(token, str) or not isinstance(index, numbers.Integral):
            raise TypeError(f"a vocabulary maps each token to an integer id; found {token!r}: {index!r}")
        if not 0 <= index < len(mapping):
            raise ValueError(f"the ids of {len(mapping)} tokens count from 0; found {token!r}: {index}")
        if owners.setdefault(index, token) != token:
            raise ValueError(f"the tokens {owners[index]!r} and {token!r} both have the id {index}")
    return {token: int(index) for index, token in owners.items()}


def read_folder(folder: Path) -> tuple[Path | dict[str, int], dict[str, Any], set[str]]:
    """A model's vocabulary, its arguments for BertTokenizer, and the tokens that it keeps whole in a text."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder; pass a local one, since nothing is downloaded")
    config = _read_json(folder / "special_tokens_map.json") | _read_json(folder / "tokenizer_config.json")
    tokenizer_json = _read_json(folder / "tokenizer.json")
    vocabulary: Path | dict[str, int] = folder / "vocab.txt"
    if not (folder / "vocab.txt").exists():
        # transformers 5 saves no vocab.txt.
        model = tokenizer_json.get("model", {})
        if model.get("continuing_subword_prefix") != "##":
            raise FileNotFoundError(f"{folder} has no vocab.txt and no tokenizer.json with a WordPiece model")
        vocabulary = model["vocab"]
        for part, kind in _STAGES.items():
            if (found := (tokenizer_json.get(part) or {}).get("type", kind)) != kind:
                raise ValueError(f"{folder}/tokenizer.json has the {part} {found}; only {kind} is supported")
    for name, value in _FIXED.items():
        if config.get(name, value) != value:
            raise ValueError(f"{folder} sets {name} to {config[name]!r}; only {value!r} is implemented")
    normalizer = tokenizer_json.get("normalizer") or {}
    arguments = {name: normalizer[key] for name, key in _SWITCHES.items() if key in normalizer}
    arguments |= {name: config[name] for name in _SWITCHES if name in config}
    arguments |= {name: _content(config[name]) for name in _SPECIAL if name in config}
    if (config.get("model_max_length") or _NO_LIMIT) < _NO_LIMIT:
        arguments["model_max_length"] = config["model_max_length"]
    added = [*tokenizer_json.get("added_tokens", ()), *_read_json(folder / "added_tokens.json")]
    added += config.get("added_tokens_decoder", {}).values()
    for name in ("never_split", "additional_special_tokens"):
        added += config.get(name) or ()
    return vocabulary, arguments, set(map(_content, added))


def _content(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(_read_text(path))
    except FileNotFoundError:
        return {}
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object; found a {type(found).__name__}")
    return found
