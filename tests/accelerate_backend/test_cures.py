import pytest

from verdicts import judge_all

pytestmark = pytest.mark.accelerate


def test_the_defaults_fail_what_the_set_up_cures():
    evidence = {
        "resume.epoch-order": "step 5, samples",
        "resume.data-order": "still unseen in this epoch",
        "snapshot.rotates-after-restart": "snapshots left",
    }
    results = judge_all("accelerate_backend.variants:WithDefaults", *evidence)
    for result, words in zip(results, evidence.values(), strict=True):
        assert result.outcome == "violation", result.message
        assert words in result.message
