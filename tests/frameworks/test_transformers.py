import pytest

from verdicts import judge_all

pytestmark = pytest.mark.transformers


def test_a_mid_epoch_resume_is_exact_if_the_dataset_draws_nothing():
    results = judge_all(
        "frameworks.altered_transformers:NoAugmentation", "resume.random-state", "resume.exact"
    )
    assert [(result.outcome, result.message) for result in results] == [("pass", "")] * 2


@pytest.mark.parametrize("missing", ["torch", "accelerate"])
def test_the_text_part_runs_without_what_the_trainer_needs(missing, tmp_path, monkeypatch):
    (tmp_path / "lacking.py").write_text(
        f"import sys\nsys.modules[{missing!r}] = None\n"
        "from trainconform.adapters.transformers import TransformersBackend\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    text, trainer = judge_all("lacking:TransformersBackend", "text.padding", "snapshot.keeps-newest")
    assert (text.outcome, trainer.outcome) == ("pass", "not-run")
    assert f"the Trainer needs {missing}: pip install " in trainer.message
