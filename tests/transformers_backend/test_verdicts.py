import pytest

from verdicts import other_than, run_report

pytestmark = pytest.mark.transformers


def test_transformers_passes_the_text_clauses_with_no_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    done, results = run_report("transformers", tmp_path)
    assert done.returncode == 0, done.stdout
    assert other_than("unsupported", results) == {"text.pre-split": "pass", "text.padding": "pass"}
    assert not results["text.pre-split"]["notes"] + results["text.padding"]["notes"], "all of it was tried"
