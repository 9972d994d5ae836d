import json

import pytest

from shipped import assert_declared, assert_reproduced
from verdicts import UNMEASURED, judge_all, other_than, run_report

pytestmark = pytest.mark.lightning

PASSED = {
    "snapshot": "keeps-newest keeps-all keeps-best holds-its-step async-isolated rotates-after-restart "
    "spares-other-files on-error on-interrupt zero-limit ignores-mtime old-file-removed",
    "trainer": "stops-at-limit",
    "loader": "covers-epoch order-ignores-workers reshuffles worker-randomness worker-error worker-death "
    "kept-batches no-leftovers",
    "resume": "step-count learning-rate optimizer",
    "crash": "never-zero-snapshots write-error-keeps-previous second-writer missing-part",
    "parallel": "ranks-start-equal equals-one-process one-snapshot-per-step hang-ends-job",
}
KNOWN = {
    "snapshot.saves-at-end": "step 12 among them",
    "snapshot.keeps-last-good": "one with finite weights",
    "resume.interrupt": "expected one of step 5",
    "resume.log-history": "[0, 1, 2, 3, 4, 5] and [4, 5, 6, 7]",
    "crash.write-error-reported": "it returned, and the snapshot is not whole",
    "crash.kill-during-save": "with the temporary folder on another filesystem",
    "snapshot.limit-lowered": "[2, 4, 6, 8, 10, 12, 14, 16]",
    "snapshot.moved-folder": "[8, 10, 12, 14, 16]",
    "resume.random-state": "random draws",
    "resume.epoch-order": "step 5, samples",
    "resume.data-order": "still unseen in this epoch",
    "resume.accumulation": "step 4, samples",
    "resume.exact-mid-epoch": "step 6, samples",
    "resume.exact": "step 3, samples",
    "resume.sigterm": "snapshots left",
    "parallel.resume-other-world": "the rest of the epoch",
    "parallel.resume-per-rank": "rank 0, step 9, samples",
    "crash.no-litter": "cut files in the temporary folder",
    "crash.synced-before-delete": "was not synced",
    "crash.truncated-newest": "it raised",
    "crash.bit-flip": "weights that the restart begins with",
    "loader.own-generator": "expected 24; actual: 4",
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
    cured = ["resume.epoch-order", "resume.data-order", "resume.accumulation"]
    assert_declared(
        results, {"StatefulDataLoader": cured, "detect_anomaly=True": ["snapshot.keeps-last-good"]}
    )


def test_a_stateful_loader_costs_an_epoch():
    (result,) = judge_all("trainconform.adapters.lightning:StatefulLoader", "resume.step-count")
    assert result.outcome == "violation", result.message
    assert "it made no update" in result.message
    assert_reproduced("lightning", "stateful_loader.py")
