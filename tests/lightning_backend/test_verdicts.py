import json
from pathlib import Path

import pytest

from verdicts import UNMEASURED, judge_all, other_than, run_report

pytestmark = pytest.mark.lightning

PASSED = {
    "snapshot": "keeps-newest keeps-all keeps-best holds-its-step async-isolated rotates-after-restart "
    "spares-other-files on-error on-interrupt zero-limit ignores-mtime old-file-removed",
    "trainer": "stops-at-limit",
    "loader": "covers-epoch order-ignores-workers reshuffles worker-randomness worker-error worker-death "
    "kept-batches no-leftovers",
    "resume": "learning-rate optimizer epoch-order data-order accumulation",
    "crash": "never-zero-snapshots write-error-keeps-previous second-writer missing-part",
    "parallel": "ranks-start-equal equals-one-process one-snapshot-per-step",
}
KNOWN = {
    "resume.step-count": "it made no update",
    "crash.write-error-reported": "it returned, and the snapshot is not whole",
    "crash.kill-during-save": "with the temporary folder on another filesystem",
    "snapshot.limit-lowered": "[2, 4, 6, 8, 10, 12, 14, 16]",
    "snapshot.moved-folder": "[8, 10, 12, 14, 16]",
    "resume.random-state": "random draws",
    "resume.exact-mid-epoch": "random draws",
    "resume.exact": "random draws",
    "resume.sigterm": "random draws",
    "parallel.resume-per-rank": "rank 0, step 9, samples",
    "crash.no-litter": "cut files in the temporary folder",
    "crash.synced-before-delete": "was not synced",
    "crash.truncated-newest": "it raised",
    "crash.bit-flip": "weights that the restart begins with",
    "loader.draws-ignore-workers": "sample 0's draws from random",
    "loader.no-short-epoch": "a quiet end",
}


def test_lightning_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("lightning", tmp_path, "-n", 2)
    passed = {f"{area}.{name}": "pass" for area, names in PASSED.items() for name in names.split()}
    assert other_than("unsupported", results) == passed | dict.fromkeys(KNOWN, "known") | UNMEASURED
    for clause in KNOWN.keys() - UNMEASURED:
        assert KNOWN[clause] in json.dumps(results[clause])
    assert done.returncode == 0 or UNMEASURED, done.stdout


def test_a_plain_loader_trades_the_lost_epoch_for_the_order(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    results = judge_all(
        "lightning_variants:PlainLoader", "resume.step-count", "resume.data-order", "resume.epoch-order"
    )
    assert [result.outcome for result in results] == ["pass", "violation", "violation"]
