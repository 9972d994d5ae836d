import pytest

from verdicts import assert_verdicts, run_report

pytestmark = pytest.mark.accelerate

PASSED = {
    "snapshot": "keeps-newest keeps-all holds-its-step rotates-after-restart limit-lowered zero-limit "
    "moved-folder ignores-mtime old-file-removed",
    "state": "round-trip file-round-trip load-copies buffers tied-weights wrapper-round-trip "
    "mismatch-reported optimizer-round-trip optimizer-mismatch-reported",
    "loader": "covers-epoch order-ignores-workers reshuffles worker-randomness ranks-partition "
    "worker-error worker-death kept-batches no-leftovers",
    "resume": "step-count learning-rate optimizer loader-state epoch-order data-order accumulation "
    "exact-mid-epoch",
    "crash": "write-error-reported",
    "parallel": "ranks-start-equal equals-one-process unused-parameters one-snapshot-per-step "
    "resume-per-rank",
}
KNOWN = {
    "snapshot.spares-other-files": "checkpoint_0.bak/model.safetensors was deleted",
    "state.rejected-load-changes-nothing": "weights after the load raised RuntimeError",
    "loader.draws-ignore-workers": "sample 0's draws from random",
    "loader.stream-not-duplicated": "[0, 0, 1, 1, ",
    "loader.no-short-epoch": "a quiet end",
    "resume.random-state": "the dataset's random draws",
    "resume.exact": "the dataset's random draws",
    "resume.sigterm": "snapshots left",
    "crash.kill-during-save": "FileNotFoundError",
    "crash.never-zero-snapshots": "none; the files are",
    "crash.write-error-keeps-previous": "FileNotFoundError",
    "crash.synced-before-delete": "did not exist yet",
    "crash.second-writer": "actual: step 10",
    "crash.truncated-newest": "SafetensorError",
    "crash.bit-flip": "weights that the restart begins with",
    "crash.missing-part": "dropout's random draws",
}
# No restart survives the kills that this clause repeats.
NOT_RUN = ["crash.no-litter"]


def test_accelerate_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("accelerate", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    assert_verdicts(results, PASSED, KNOWN, NOT_RUN)
    assert "leaves the loop to its user" in results["trainer.stops-at-limit"]["message"]
