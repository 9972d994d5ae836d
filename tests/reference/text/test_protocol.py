"""An adapter's bug in the text part is never the framework's violation."""

import pytest

from verdicts import judge_all

ADAPTERS = """
from plain import PlainBackend, PlainText
from trainconform.backend import TextPart, Unsupported

def backend(**methods):
    part = type("Text", (PlainText,), methods)
    return type("Backend", (PlainBackend,), {"text": lambda _: part()})

def returning(change):
    return backend(encode=lambda *arguments: change(PlainText.encode(*arguments)))

def uncased(self, vocab_file, lower_case):
    if not lower_case:
        raise Unsupported("uncased only")
    return PlainText.build(self, vocab_file, lower_case)

Nested = returning(lambda row: {name: [values] for name, values in row.items()})
OnlyIds = returning(lambda row: {"input_ids": row["input_ids"]})
NoMask = returning(lambda row: {name: row[name] for name in ("input_ids", "token_type_ids")})
NoBatches = backend(encode_batch=TextPart.encode_batch)
Uncased = backend(build=uncased)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "outcome", "words"),
    [
        ("Nested", "error", "one flat row of integers"),
        ("OnlyIds", "error", "must return token_type_ids"),
        ("NoBatches", "unsupported", "does not cover padded batches"),
        ("NoMask", "pass", "no attention mask"),
        ("Uncased", "pass", "no cased tokenizer was tried"),
    ],
)
def test_what_an_adapter_lacks(tmp_path, monkeypatch, backend, outcome, words):
    (tmp_path / "text_adapters.py").write_text(ADAPTERS)
    monkeypatch.syspath_prepend(tmp_path)
    (result,) = judge_all(f"text_adapters:{backend}", "text.padding")
    assert result.outcome == outcome
    assert words in " ".join([result.message, *result.notes])
