"""Jobs of several ranks. Most run under a small launcher, since MPI is slow to start under strace."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from auditing import JOBS, NO_LOG, audited, job, only, set_up
from verdicts import needs_strace, other_than

pytestmark = [pytest.mark.slow, needs_strace]
KILL, WRITE, DAMAGED = "kill-during-save", "write-error", "damaged-newest"
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def ranks(*flags, count=2):
    return [sys.executable, JOBS / "launcher.py", str(count), *job("sharded", *flags)[1:]]


def violation(tmp_path, clause, *flags):
    result = audited(tmp_path, ranks(*flags), *only(clause))[clause]
    assert result["outcome"] == "violation"
    return result


def test_a_sound_job_passes_every_clause(tmp_path):
    results = audited(tmp_path, ranks())
    assert other_than("pass", results) == NO_LOG
    tried = "rank 0 held back, rank 1 held back, rank 0 killed alone, rank 1 killed alone"
    assert f"also tried: {tried}" in results[KILL]["notes"]
    assert "ranks 0, 1 ran on" in set_up(tmp_path)


@pytest.mark.parametrize(("design", "count"), [("background", 2), ("gathered", 2), ("no-marker", 3)])
def test_other_sound_designs_pass(tmp_path, design, count):
    results = audited(tmp_path, ranks("--design", design, count=count), *only(KILL, WRITE, DAMAGED))
    assert other_than("pass", results) == {}
    assert f"rank {count - 1} killed alone" in " ".join(results[KILL]["notes"])
    assert "not tried" not in str(results[KILL]["partial"])


@pytest.mark.parametrize(
    ("flags", "operation"),
    [
        (["--fault", "no-barrier"], "rename out/step-4/done.tmp to out/step-4/done.json`"),
        (["--fault", "deletes-early", "--design", "no-marker"], "delete out/step-2/rank"),
    ],
)
def test_a_missing_barrier_is_found_by_holding_a_rank_back(tmp_path, flags, operation):
    result = violation(tmp_path, KILL, *flags)
    assert f"rank 0 runs `{operation}" in result["cause"]
    assert "without waiting for rank 1" in result["cause"]
    assert "barrier" in result["fix"]


def test_shards_that_reuse_their_names_are_joined_across_steps(tmp_path):
    result = violation(tmp_path, KILL, "--fault", "reused-names")
    assert "silently joined shards of two steps" in result["actual"]
    assert "is of save 1, and rank" in result["cause"]
    assert "new folder" in result["fix"]


def test_what_the_survivors_delete_counts(tmp_path):
    result = violation(tmp_path, KILL, "--fault", "cleans-up")
    assert result["scenario"].startswith("rank 1 alone killed in save 2 of 3")
    assert "rank 0 still runs `delete out/step-2/" in result["cause"]


def test_a_background_save_of_live_weights(tmp_path):
    result = violation(tmp_path, KILL, "--design", "background", "--fault", "no-copy")
    assert "out/final.npy" in result["actual"]


@pytest.mark.mpi
def test_a_rank_that_fails_must_not_leave_the_others_waiting(tmp_path):
    result = audited(tmp_path, [MPIEXEC, "-n", "2", *job("sharded")], *only(WRITE), "--timeout", "4")[WRITE]
    assert "ranks were forks" in set_up(tmp_path)
    assert "had not ended" in result["actual"]
    assert "python -m mpi4py" in result["fix"]


def test_a_save_must_not_be_committed_without_one_ranks_shard(tmp_path):
    result = violation(tmp_path, WRITE, "--fault", "commits-anyway")
    assert "done.json` still runs after `write out/step-4/rank" in result["cause"]
    assert "on rank" in result["scenario"]


def test_a_stale_shard_passes_its_own_checksum(tmp_path):
    result = violation(tmp_path, DAMAGED, "--fault", "own-checksum")
    assert "rank 0's out/step-4/rank0.bin swapped for that of save 1" in result["scenario"]
    assert "silently joined shards of two steps" in result["actual"]
    assert "store the step in each shard" in result["fix"]


def test_one_rank_must_not_fall_back_alone(tmp_path):
    result = violation(tmp_path, DAMAGED, "--fault", "falls-back-alone")
    assert "rank 0's out/step-2/rank0.bin is of save 1, and rank 1's" in result["cause"]
    assert "Decide together" in result["fix"]
