"""Jobs of several ranks. Most run under a small launcher, since MPI is slow to start under strace."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from auditing import JOBS, NO_LOG, audited, job, only, set_up
from trainconform.harness import network
from verdicts import needs_strace, other_than

pytestmark = [pytest.mark.slow, needs_strace]
KILL, WRITE, DAMAGED = "kill-during-save", "write-error", "damaged-newest"
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
IS_PRIVATE = "from trainconform.harness import network; assert network.is_private()"


@pytest.fixture
def private_network():
    """Real launchers listen on every interface."""
    if subprocess.run([sys.executable, "-c", IS_PRIVATE], preexec_fn=network.go_private).returncode:
        pytest.skip("needs a network namespace")


def torchrun(name, *arguments):
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *job(name, *arguments)[1:]]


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
    assert "out/step-4/rank0.bin holds other values when its writer is slow" in result["cause"]
    assert "Copy the state" in result["fix"]


@pytest.mark.mpi
def test_a_rank_that_fails_must_not_leave_the_others_waiting(tmp_path, private_network):
    result = audited(tmp_path, [MPIEXEC, "-n", "2", *job("sharded")], *only(WRITE), "--timeout", "4")[WRITE]
    assert "ranks were forks" in set_up(tmp_path)
    assert "had not ended" in result["actual"]
    assert "python -m mpi4py" in result["fix"]


def test_a_save_must_not_be_committed_without_one_ranks_shard(tmp_path):
    result = violation(tmp_path, WRITE, "--fault", "commits-anyway")
    # Usually a write. On a busy machine, the first failure to be reported has been the shard's rename.
    assert re.search(r"done.json` still runs after `\w+ out/step-4/rank\d", result["cause"])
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


def wrapped(tmp_path, name, before):
    """The sound job, under a launcher of that name, with code that each rank runs first."""
    script = f"import os, runpy, sys\n{before}\nrunpy.run_path({str(JOBS / 'sharded_job.py')!r})"
    (tmp_path / "train.py").write_text(script)
    shutil.copy(JOBS / "launcher.py", tmp_path / name)
    return [sys.executable, name, "2", "train.py", "{out}"]


def installed(tmp_path, library=""):
    """The variables with which a job can import `library`, and so is worth warming."""
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "library.py").write_text(library)
    return {"PYTHONPATH": f"{packages}:{':'.join(sys.path)}"}


def test_warm_ranks_do_not_hide_a_checkpoint_that_depends_on_the_hash_seed(tmp_path):
    salt = "import library, zlib; crc = zlib.crc32; zlib.crc32 = lambda data: crc(data, hash('a') % 2**32)"
    variables = installed(tmp_path) | {"PYTHONHASHSEED": "random"}
    result = audited(tmp_path, wrapped(tmp_path, "launch.py", salt), *only("resumes"), env=variables)[
        "resumes"
    ]
    assert "from the start" in result["actual"]


def test_a_warm_rank_exchanges_signals_and_its_status_with_the_launcher(tmp_path):
    before = """import library, pathlib, signal
signal.signal(signal.SIGTERM, lambda *_: (print("got SIGTERM"), os._exit(0)))
sys.excepthook = lambda *_: signal.pause()
if os.environ["RANK"] == "1" and os.listdir(sys.argv[1]):
    pathlib.Path.write_bytes = lambda *_: os._exit(3)"""
    variables = installed(tmp_path)
    results = audited(tmp_path, wrapped(tmp_path, "launch.py", before), *only("resumes"), env=variables)
    assert "exited with status 1" in results["resumes"]["actual"]
    assert "got SIGTERM" in results["resumes"]["output"]
    assert "ranks were forks" in set_up(tmp_path)


def test_shards_are_one_save_even_if_a_restart_reads_only_one(tmp_path):
    before = """import pathlib
read = pathlib.Path.read_bytes
pathlib.Path.read_bytes = lambda path: read(path.with_name("rank0.bin"))"""
    audited(tmp_path, wrapped(tmp_path, "launch.py", before), *only("resumes"))
    assert "the last of 3 saves" in set_up(tmp_path)


def test_each_rank_is_forked_from_a_process_that_imported_as_that_rank(tmp_path):
    library = "import os; print(rank := os.environ['RANK'], file=open('log', 'a'))"
    command = wrapped(tmp_path, "launch.py", "import library; assert library.rank == os.environ['RANK']")
    # The audit's own rank variables, as in a Slurm job, are not the launcher's.
    variables = installed(tmp_path, library) | {"SLURM_PROCID": "3", "SLURM_NTASKS": "4"}
    results = audited(tmp_path, command, *only("resumes", "exact-resume"), env=variables)
    assert other_than("pass", results) == {}
    assert "ranks 0, 1 ran on" in set_up(tmp_path)
    # The first run, and the warm process.
    assert sorted((tmp_path / "log").read_text().split()) == [*"0011"]


@pytest.mark.parametrize("launcher", ["torchrun", "launch.py"])
@pytest.mark.parametrize("needs_it", [False, True])
def test_ranks_have_no_network_unless_they_need_it(tmp_path, private_network, launcher, needs_it):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; reached = not socket.socket().connect_ex({server.getsockname()})"
        log = f"print(reached, file=open('log', 'a')); assert reached >= {needs_it}"
        results = audited(tmp_path, wrapped(tmp_path, launcher, f"{connect}\n{log}"), *only("resumes"))
    assert other_than("pass", results) == {}
    first, *_, last = (tmp_path / "log").read_text().split()
    assert last == str(needs_it)
    assert needs_it or first == str(launcher != "torchrun")
    assert ("the machine's network, since the command needs it" in set_up(tmp_path)) == needs_it


@pytest.mark.mpi
def test_trainref_survives_damage_to_any_shard(tmp_path, private_network):
    command = [MPIEXEC, "-n", "2", *job("trainref", "--sharded", "--background")]
    assert other_than("pass", audited(tmp_path, command, *only(DAMAGED))) == {}


@pytest.mark.heavy_audit
def test_torchrun_with_a_file_for_each_rank_and_a_rename(tmp_path, private_network):
    assert other_than("pass", audited(tmp_path, torchrun("ranks"), *only(KILL))) == {}


@pytest.mark.heavy_audit
def test_torchrun_with_a_file_for_each_rank_and_no_commit(tmp_path, private_network):
    result = audited(tmp_path, torchrun("ranks", "--no-commit"), *only(KILL))[KILL]
    assert "gives the checkpoint its final name while it is empty" in result["cause"]


@pytest.mark.heavy_audit
def test_async_dcp_survives_kills_but_loads_a_stale_shard(tmp_path, private_network):
    results = audited(tmp_path, torchrun("dcp", "async"), *only(KILL, DAMAGED))
    assert other_than("pass", results) == {DAMAGED: "violation"}
    assert "silently joined shards of two steps" in results[DAMAGED]["actual"]
    assert "ranks were forks" in set_up(tmp_path)


@pytest.mark.heavy_audit
def test_dcp_joins_two_steps_in_a_reused_folder(tmp_path, private_network):
    result = audited(tmp_path, torchrun("dcp", "reused"), *only(KILL))[KILL]
    assert "silently joined shards of two steps" in result["actual"]
    assert "rank 0's out/latest/__0_0.distcp is of save 1, and rank 1's" in result["cause"]


@pytest.mark.heavy_audit
def test_dcp_passes_with_the_documented_commit(tmp_path, private_network):
    results = audited(tmp_path, torchrun("dcp", "committed"), *only(KILL, WRITE, DAMAGED))
    assert other_than("pass", results) == {}


def syncing_ranks(*fault):
    """With -m mpi4py, an exception on one rank ends them all."""
    return [MPIEXEC, "-n", "2", sys.executable, "-m", "mpi4py", *job("mpi_syncs", *fault)[1:]]


@pytest.mark.mpi
def test_ranks_that_each_sync_their_shard_pass(tmp_path, private_network):
    results = audited(tmp_path, syncing_ranks(), *only("power-cut", "sync-error"))
    assert other_than("pass", results) == {}
    assert results["sync-error"]["partial"] == ""


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("fault", "clause", "cause"),
    [
        ("one-forgets", "power-cut", "out/step-3/rank1.npy, whose data is not synced"),
        ("ignores-errors", "sync-error", ".npy` failed, and the error is ignored"),
    ],
)
def test_a_fault_in_how_ranks_sync(tmp_path, private_network, fault, clause, cause):
    result = audited(tmp_path, syncing_ranks(fault), *only(clause))[clause]
    assert result["outcome"] == "violation"
    assert cause in result["cause"]
