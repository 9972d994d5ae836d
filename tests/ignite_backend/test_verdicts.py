import pytest

from verdicts import assert_verdicts, run_report

pytestmark = pytest.mark.ignite

PASSED = {
    "snapshot": "keeps-newest keeps-all keeps-best holds-its-step rotates-after-restart "
    "spares-other-files zero-limit moved-folder ignores-mtime",
    "trainer": "stops-at-limit trigger-interval",
    "state": "round-trip file-round-trip load-copies buffers tied-weights wrapper-round-trip "
    "mismatch-reported optimizer-round-trip optimizer-mismatch-reported",
    "resume": "learning-rate optimizer triggers-once epoch-order random-state accumulation",
    "crash": "write-error-reported missing-part",
    "parallel": "ranks-start-equal equals-one-process unused-parameters one-snapshot-per-step",
}
KNOWN = {
    "snapshot.limit-lowered": "[8, 10, 12, 14, 16]",
    "snapshot.old-file-removed": "FileNotFoundError",
    "state.rejected-load-changes-nothing": "weights after the load raised RuntimeError",
    "resume.step-count": "actual: [1, 2, 3, 4]",
    "resume.data-order": "still unseen in this epoch",
    "resume.exact-mid-epoch": "step 6, samples",
    "resume.exact": "step 3, samples",
    "resume.sigterm": "snapshots left",
    "crash.kill-during-save": "FileNotFoundError",
    "crash.never-zero-snapshots": "none; the files are []",
    "crash.write-error-keeps-previous": "actual: step 0",
    "crash.synced-before-delete": "did not exist yet",
    "crash.second-writer": "FileNotFoundError",
    "crash.truncated-newest": "it raised",
    "crash.bit-flip": "weights that the restart begins with",
    "parallel.resume-per-rank": "dropout's random draws",
}
# No restart survives the kills that this clause repeats.
NOT_RUN = ["crash.no-litter"]


def test_ignite_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("ignite", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    assert_verdicts(results, PASSED, KNOWN, NOT_RUN)
