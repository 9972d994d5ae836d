"""One tokenizer in threads, workers and pickles; and none, where its library is missing."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

import trainref
from trainref.text import BertTokenizer
from verdicts import judge_all

TEXTS = [" ".join(["Cats"] * count) for count in range(1, 13)]


def test_threads_keep_their_own_lengths(tokenizer):
    def ids(length):
        options = {"padding": "max_length", "truncation": True, "return_tensors": None}
        return tokenizer(TEXTS, max_length=length, **options)["input_ids"]

    lengths = list(range(2, 30)) * 8
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ids, lengths)) == list(map(ids, lengths))


def test_workers_tokenize_in_silence_after_their_parent_has(tokenizer, capfd, monkeypatch):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    collate = partial(tokenizer, padding=True)
    threads = {thread.id for thread in psutil.Process().threads()}
    due = [collate(TEXTS[at : at + 4], return_tensors=None)["input_ids"] for at in (0, 4, 8)]
    assert {thread.id for thread in psutil.Process().threads()} <= threads
    batches = list(trainref.io.DataLoader(TEXTS, batch_size=4, num_workers=2, collate_fn=collate))
    assert [batch["input_ids"].numpy().tolist() for batch in batches] == due
    assert batches[0]["input_ids"].place == trainref.to_tensor([1]).place
    assert capfd.readouterr() == ("", "")


def test_a_pickle_keeps_the_settings(vocabulary):
    copy = pickle.loads(pickle.dumps(BertTokenizer(vocabulary, do_lower_case=False, model_max_length=5)))
    ids = copy("Cat[MASK] café a", truncation=True)["input_ids"]
    assert copy.batch_decode(ids) == ["[CLS] Cat [MASK] café [SEP]"]


def test_without_the_library_it_gives_the_command(vocabulary, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ModuleNotFoundError, match='pip install "tokenizers<1"'):
        BertTokenizer(vocabulary)


@pytest.mark.slow
def test_without_the_library_only_the_text_clauses_are_not_run(tmp_path, monkeypatch):
    (tmp_path / "tokenizers.py").write_text("raise ModuleNotFoundError(name='tokenizers')")
    monkeypatch.syspath_prepend(tmp_path)
    *texts, other = judge_all("reference", "text.pre-split", "text.padding", "tensor.fill")
    assert [result.outcome for result in (*texts, other)] == ["not-run", "not-run", "pass"]
    assert all('pip install "tokenizers<1"' in result.message for result in texts)


def test_version_1_of_the_library_is_refused_with_the_cure(monkeypatch):
    monkeypatch.setattr("tokenizers.Tokenizer", object)
    with pytest.raises(ImportError, match="does not support tokenizers 1"):
        BertTokenizer({})
