import pytest

from shipped import assert_declared, assert_reproduced
from verdicts import assert_verdicts, judge_all, run_report

pytestmark = pytest.mark.ppe

PASSED = {
    "snapshot": "keeps-newest keeps-all keeps-best holds-its-step rotates-after-restart on-error "
    "async-isolated limit-lowered zero-limit moved-folder old-file-removed",
    "trainer": "stops-at-limit trigger-interval cleans-up-on-error",
    "state": "round-trip load-copies buffers tied-weights wrapper-round-trip mismatch-reported "
    "file-round-trip optimizer-round-trip optimizer-mismatch-reported",
    "resume": "step-count learning-rate optimizer triggers-once",
    "crash": "kill-during-save never-zero-snapshots write-error-reported write-error-keeps-previous "
    "no-litter second-writer missing-part",
    "parallel": "ranks-start-equal equals-one-process unused-parameters one-snapshot-per-step hang-ends-job",
}
KNOWN = {
    "snapshot.saves-at-end": "step 12 among them",
    "snapshot.keeps-last-good": "one with finite weights",
    "resume.interrupt": "expected one of step 5",
    "resume.log-history": "11, 12] are gone",
    "snapshot.spares-other-files": "snapshot_iter_2.bak was deleted",
    "snapshot.on-interrupt": "snapshots left by the failure",
    "snapshot.ignores-mtime": "where the restart begins",
    "state.moments-follow-parameters": "weights after 6 steps",
    "state.rejected-load-changes-nothing": "weights after the load raised RuntimeError",
    "resume.epoch-order": "step 5, samples",
    "resume.data-order": "still unseen in this epoch",
    "resume.random-state": "random draws",
    "resume.exact-mid-epoch": "step 6, samples",
    "resume.exact": "step 3, samples",
    "resume.sigterm": "snapshots left",
    "crash.synced-before-delete": "was not synced",
    "crash.truncated-newest": "it raised",
    "crash.bit-flip": "weights that the restart begins with",
    "parallel.resume-other-world": "the rest of the epoch",
    "parallel.resume-per-rank": "step 9, samples",
}
PASSES_WITH = {
    'a filename that ends in ".pt"': ["snapshot.spares-other-files"],
    "DistributedSampler(num_replicas=1, rank=0)": ["resume.epoch-order"],
}


def test_ppe_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("ppe", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    assert_verdicts(results, PASSED, KNOWN)
    assert_declared(results, PASSES_WITH)


def test_the_thread_writer_saves_a_later_steps_weights():
    (result,) = judge_all("ppe_backend.variants:WritesInAThread", "snapshot.async-isolated")
    assert result.outcome == "violation", result.message
    assert "weights in the snapshot of step 5" in result.message
    assert_reproduced("ppe", "thread_writer.py")
