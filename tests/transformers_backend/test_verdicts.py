from pathlib import Path

import pytest

from shipped import assert_declared
from verdicts import UNMEASURED, judge_all, other_than, run_report

pytestmark = pytest.mark.transformers

PASSED = {
    "snapshot": "keeps-newest keeps-all keeps-best holds-its-step rotates-after-restart limit-lowered "
    "zero-limit moved-folder old-file-removed saves-at-end",
    "trainer": "stops-at-limit",
    "resume": "learning-rate optimizer epoch-order data-order accumulation exact-mid-epoch log-history",
    "crash": "never-zero-snapshots write-error-reported",
    "text": "pre-split padding",
}
KNOWN = {
    "snapshot.keeps-last-good": "one with finite weights",
    "resume.interrupt": "expected one of step 5",
    "snapshot.spares-other-files": "checkpoint-2.bak/model.safetensors was deleted",
    "snapshot.ignores-mtime": "[8, 10, 14]",
    "resume.step-count": "actual: [7]",
    "resume.random-state": "the dataset's random draws",
    "resume.exact": "the dataset's random draws",
    "resume.sigterm": "snapshots left",
    "crash.kill-during-save": "Can't find a valid checkpoint",
    "crash.write-error-keeps-previous": "Can't find a valid checkpoint",
    "crash.synced-before-delete": "model.safetensors was not synced",
    "crash.second-writer": "step 10",
    "crash.truncated-newest": "SafetensorError",
    "crash.bit-flip": "weights that the restart begins with",
    "crash.missing-part": "step 9, learning rate",
}


def test_transformers_passes_all_but_its_known_deviations_with_no_download(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    done, results = run_report("transformers", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    passed = {f"{area}.{name}": "pass" for area, names in PASSED.items() for name in names.split()}
    due = passed | dict.fromkeys(KNOWN, "known") | {"crash.no-litter": "not-run"} | UNMEASURED
    assert other_than("unsupported", results) == due
    for clause in KNOWN.keys() - UNMEASURED:
        assert KNOWN[clause] in results[clause]["message"]
    assert_declared(results, passes_with={})
    assert "with enable_jit_checkpoint=True it gave violation" in " ".join(results["resume.sigterm"]["notes"])
    assert "optimizer.pt is removed" in results["crash.missing-part"]["scenario"]
    assert "see crash.kill-during-save" in results["crash.no-litter"]["message"]
    assert not results["text.pre-split"]["notes"] + results["text.padding"]["notes"], "all of it was tried"


def test_a_mid_epoch_resume_is_exact_if_the_dataset_draws_nothing(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    results = judge_all("no_augmentation:Backend", "resume.random-state", "resume.exact")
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
