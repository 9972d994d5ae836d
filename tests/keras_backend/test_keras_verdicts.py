import os
import subprocess
import sys

import pytest

from shipped import assert_declared
from verdicts import needs_strace, other_than, run_report

pytestmark = pytest.mark.keras

PASSED = {
    "snapshot": "holds-its-step spares-other-files moved-folder ignores-mtime",
    "state": "round-trip buffers",
    "resume": "learning-rate optimizer",
    "crash": "second-writer",
}
KNOWN = {
    "snapshot.saves-at-end": "step 12 among them",
    "snapshot.keeps-last-good": "one with finite weights",
    "resume.interrupt": "expected one of step 5",
    "resume.log-history": "expected [0, 1, 2]; actual: [0]",
    "snapshot.keeps-best": "TypeError: 'NoneType' object is not callable",
    "state.mismatch-reported": "actual: nothing",
    "precision.small-updates": "actual: 0",
    "state.rejected-load-changes-nothing": "weights after the load raised ValueError",
    "resume.step-count": "expected step 12; actual: step 13",
    "resume.epoch-order": "step 5, samples",
    "resume.data-order": "actual: [0, 1, 2, 3]",
    "resume.random-state": "step 9, the dataset's random draws",
    "resume.exact-mid-epoch": "step",
    "resume.exact": "step 3, samples",
    "resume.sigterm": "expected one of step 5",
    "crash.kill-during-save": "it raised OSError",
    "crash.never-zero-snapshots": "expected one at least",
    "crash.write-error-reported": "it returned, and the snapshot is not whole",
    "crash.write-error-keeps-previous": "it raised OSError",
    "crash.synced-before-delete": "latest.weights.h5 was not",
    "crash.truncated-newest": "it raised OSError",
    # The flip hit live data: the restart has other weights.
    "crash.bit-flip": "weights that the restart begins with: expected w0[2, 0]",
    "crash.missing-part": "actual: step 0",
}


@needs_strace
def test_keras_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("keras", tmp_path, "-n", 2)
    assert done.returncode == 0, done.stdout
    passed = {f"{area}.{name}": "pass" for area, names in PASSED.items() for name in names.split()}
    unmeasured = {"crash.no-litter": "not-run"}
    assert other_than("unsupported", results) == passed | dict.fromkeys(KNOWN, "known") | unmeasured
    for clause, words in KNOWN.items():
        assert words in results[clause]["message"]
    assert_declared(
        results,
        {
            "double_checkpoint=True": ["crash.never-zero-snapshots"],
            "TerminateOnNaN(raise_error=True)": ["snapshot.keeps-last-good"],
        },
        ["trainer.stops-at-limit"],
    )


def test_loading_the_adapter_leaves_jax_unstarted_and_so_safe_to_fork():
    code = (
        "import psutil, jax._src.xla_bridge, trainconform.adapters.keras as adapter; adapter.KerasBackend(); "
        "print(jax._src.xla_bridge.backends_are_initialized(), psutil.Process().num_threads())"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "1"], done.stderr
