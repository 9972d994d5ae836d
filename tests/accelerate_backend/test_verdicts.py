import pytest

from shipped import ON_THE_LOOP, assert_declared
from verdicts import assert_verdicts, run_report

pytestmark = pytest.mark.accelerate

PASSED = {
    "snapshot": "keeps-newest keeps-all rotates-after-restart limit-lowered zero-limit "
    "moved-folder ignores-mtime old-file-removed",
    "state": "round-trip file-round-trip load-copies buffers tied-weights wrapper-round-trip "
    "mismatch-reported optimizer-round-trip optimizer-mismatch-reported",
    "loader": "covers-epoch order-ignores-workers reshuffles worker-randomness ranks-partition "
    "worker-error worker-death kept-batches no-leftovers",
    "resume": "learning-rate optimizer epoch-order",
    "crash": "write-error-reported",
    "parallel": "ranks-start-equal equals-one-process unused-parameters one-snapshot-per-step hang-ends-job",
}
KNOWN = {
    "snapshot.keeps-last-good": "one with finite weights",
    "snapshot.spares-other-files": "checkpoint_0.bak/model.safetensors was deleted",
    "state.moments-follow-parameters": "weights after 6 steps",
    "precision.small-updates": "actual: 0",
    "state.rejected-load-changes-nothing": "weights after the load raised RuntimeError",
    "loader.own-generator": "expected 24; actual: 4",
    "loader.draws-ignore-workers": "sample 0's draws from random",
    "loader.stream-not-duplicated": "[0, 0, 1, 1, ",
    "loader.no-short-epoch": "a quiet end",
    "resume.random-state": "the dataset's random draws",
    "resume.loader-state": "the rest of the epoch",
    "resume.exact-mid-epoch": "step 6, samples",
    "resume.exact": "step 3, samples",
    "parallel.resume-per-rank": "rank 0, step 9, samples",
    "crash.kill-during-save": "FileNotFoundError",
    "crash.never-zero-snapshots": "none; the files are",
    "crash.write-error-keeps-previous": "FileNotFoundError",
    "crash.synced-before-delete": "did not exist yet",
    "crash.second-writer": "actual: step 10",
    "crash.truncated-newest": "SafetensorError",
    "crash.bit-flip": "weights that the restart begins with",
    "crash.missing-part": "step 9, samples",
}
PASSES_WITH = {
    "use_seedable_sampler=True": ["resume.loader-state"],
    "use_seedable_sampler=True and DataLoader(generator=...)": [
        "resume.exact-mid-epoch",
        "parallel.resume-per-rank",
    ],
}
LEFT_TO_USER = [*ON_THE_LOOP, "snapshot.holds-its-step", "resume.data-order", "resume.accumulation"]
LEFT_TO_USER += ["parallel.resume-other-world"]
# No restart survives the kills that this clause repeats.
NOT_RUN = ["crash.no-litter"]


def test_accelerate_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("accelerate", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    assert_verdicts(results, PASSED, KNOWN, NOT_RUN)
    assert_declared(results, PASSES_WITH, LEFT_TO_USER)
