import os
import subprocess
import sys
from pathlib import Path

import pytest

from shipped import ON_THE_LOOP, assert_declared
from verdicts import judge_all, needs_strace, other_than, run_report

pytestmark = pytest.mark.orbax

PASSED = {
    "snapshot": "keeps-newest keeps-all holds-its-step async-isolated rotates-after-restart "
    "spares-other-files limit-lowered zero-limit moved-folder ignores-mtime old-file-removed",
    "loader": "covers-epoch order-ignores-workers reshuffles worker-randomness worker-error worker-death "
    "kept-batches",
    "resume": "learning-rate optimizer epoch-order data-order loader-state exact-mid-epoch",
    "crash": "kill-during-save never-zero-snapshots write-error-reported write-error-keeps-previous "
    "no-litter missing-part",
}
KNOWN = {
    "snapshot.keeps-last-good": "one with finite weights",
    "snapshot.keeps-best": "actual: [4, 10, 12, 14, 18, 20]",
    "state.file-round-trip": "Cannot save arrays with zero size",
    "loader.own-generator": "expected 24; actual: 12",
    "loader.draws-ignore-workers": "'s draws from",
    "loader.no-short-epoch": "a quiet end",
    "loader.no-leftovers": "actual: processes",
    "crash.synced-before-delete": "_METADATA was not synced",
    "crash.second-writer": "expected step 6; actual: step 10",
    "crash.truncated-newest": "it raised",
    # The flip hit live data: the restart has other weights, at once or after a step.
    "crash.bit-flip": "weights",
}


@needs_strace
def test_orbax_passes_all_but_its_known_deviations(tmp_path):
    done, results = run_report("orbax", tmp_path, "-n", 2, timeout=3600)
    assert done.returncode == 0, done.stdout
    passed = {f"{area}.{name}": "pass" for area, names in PASSED.items() for name in names.split()}
    assert other_than("unsupported", results) == passed | dict.fromkeys(KNOWN, "known")
    for clause, words in KNOWN.items():
        assert words in results[clause]["message"]
    assert "with large tensors" in results["crash.bit-flip"]["scenario"]
    passes_with = {"CheckpointManagerOptions(best_fn=...)": ["snapshot.keeps-best"]}
    assert_declared(results, passes_with, [*ON_THE_LOOP, "resume.random-state", "resume.exact"])


def test_the_order_after_a_restart_rests_on_what_grain_does(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    (result,) = judge_all("altered_orbax:RestoresNoIterator", "resume.data-order")
    assert result.outcome == "violation", result.message
    assert "step 6, samples" in result.message


def test_loading_the_adapter_leaves_jax_unstarted_and_so_safe_to_fork():
    code = (
        "import psutil, jax._src.xla_bridge, trainconform.adapters.orbax as adapter; adapter.OrbaxBackend(); "
        "print(jax._src.xla_bridge.backends_are_initialized(), psutil.Process().num_threads())"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "1"], done.stderr
