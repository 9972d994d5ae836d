import pytest

from verdicts import judge_all

pytestmark = pytest.mark.ignite


def test_the_defaults_fail_what_the_options_cure_and_pass_what_include_self_breaks():
    due = {
        "resume.epoch-order": "violation",
        "snapshot.rotates-after-restart": "violation",
        "snapshot.old-file-removed": "pass",
        "crash.kill-during-save": "pass",
    }
    results = judge_all("ignite_backend.variants:WithDefaults", *due)
    assert [result.outcome for result in results] == list(due.values()), [each.message for each in results]


def test_workers_cure_the_order_inside_an_epoch():
    (result,) = judge_all("ignite_backend.variants:WithWorkers", "resume.data-order")
    assert result.outcome == "pass", result.message
