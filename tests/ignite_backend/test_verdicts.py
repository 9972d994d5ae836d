import pytest

from shipped import assert_declared, assert_reproduced
from verdicts import assert_verdicts, judge_all, run_report

pytestmark = pytest.mark.ignite

PASSED = {
    "snapshot": "keeps-newest keeps-all holds-its-step spares-other-files zero-limit old-file-removed",
    "trainer": "stops-at-limit trigger-interval",
    "state": "round-trip file-round-trip load-copies buffers tied-weights wrapper-round-trip "
    "mismatch-reported optimizer-round-trip optimizer-mismatch-reported",
    "resume": "learning-rate optimizer triggers-once",
    "crash": "kill-during-save write-error-reported",
    "parallel": "ranks-start-equal equals-one-process unused-parameters one-snapshot-per-step hang-ends-job",
}
KNOWN = {
    "snapshot.saves-at-end": "step 12 among them",
    "snapshot.keeps-last-good": "one with finite weights",
    "resume.interrupt": "expected one of step 5",
    "snapshot.keeps-best": "[4, 10, 12, 18, 20]",
    "snapshot.rotates-after-restart": "[2, 4, 6, 8]",
    "snapshot.limit-lowered": "[2, 4, 6, 8, 10, 14, 16]",
    "state.moments-follow-parameters": "weights after 6 steps",
    "state.rejected-load-changes-nothing": "weights after the load raised RuntimeError",
    "resume.step-count": "actual: [1, 2, 3, 4]",
    "resume.epoch-order": "step 5, samples",
    "resume.data-order": "still unseen in this epoch",
    "resume.random-state": "random draws",
    "resume.accumulation": "step 3, samples",
    "resume.exact-mid-epoch": "step 6, samples",
    "resume.exact": "step 3, samples",
    "resume.sigterm": "snapshots left",
    "crash.never-zero-snapshots": "none; the files are []",
    "crash.write-error-keeps-previous": "actual: step 0",
    "crash.no-litter": "[1, 2, 3, 4]",
    "crash.synced-before-delete": "did not exist yet",
    "crash.bit-flip": "weights that the restart begins with",
    "parallel.resume-other-world": "the rest of the epoch",
    "parallel.resume-per-rank": "rank 0, step 9, samples",
}
PASSES_WITH = {
    "a save on Events.COMPLETED": ["snapshot.saves-at-end"],
    "Checkpoint(include_self=True)": ["snapshot.keeps-best", "snapshot.rotates-after-restart"],
    "DeterministicEngine": ["resume.epoch-order", "resume.random-state", "resume.accumulation"],
    "DeterministicEngine and num_workers=2": ["resume.data-order", "resume.exact-mid-epoch"],
}
LEFT_TO_USER = [
    *("snapshot.moved-folder", "snapshot.ignores-mtime"),
    *("crash.truncated-newest", "crash.missing-part", "crash.second-writer"),
]


def test_ignite_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("ignite", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    assert_verdicts(results, PASSED, KNOWN)
    assert_declared(results, PASSES_WITH, LEFT_TO_USER)


def test_include_self_costs_two_passes():
    clauses = ("snapshot.old-file-removed", "crash.kill-during-save")
    for result in judge_all("trainconform.adapters.ignite:IncludeSelf", *clauses):
        assert result.outcome == "violation", result.message
        assert "FileNotFoundError" in result.message
    assert_reproduced("ignite", "include_self.py")
