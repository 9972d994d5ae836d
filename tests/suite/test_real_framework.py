"""A few clauses on real PyTorch, for tox's default. Its own environment grades them all."""

import pytest

from verdicts import REQUIRE_ALL, run_report

pytestmark = [pytest.mark.torch, pytest.mark.sample]

VERDICTS = {
    "state.round-trip": "pass",
    "state.rejected-load-changes-nothing": "known",
    "loader.covers-epoch": "pass",
    "loader.stream-not-duplicated": "known",
    "resume.loader-state": "pass",
    "modes.same-results": "pass",
    "tensor.fill": "pass",
}


def test_torch_gets_its_verdicts(tmp_path):
    selection = [word for clause in VERDICTS for word in ("--select", clause)]
    done, results = run_report("torch", tmp_path, *selection, *REQUIRE_ALL)
    assert {clause: result["outcome"] for clause, result in results.items()} == VERDICTS, done.stdout
    assert done.returncode == 0, done.stdout
