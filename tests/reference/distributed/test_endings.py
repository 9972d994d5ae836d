"""However one rank ends, the job ends, with the cause; and it goes on from there on any number of ranks."""

import os
import shutil
import signal
import subprocess
import textwrap

import numpy as np
import psutil
import pytest

import trainref
from reference.distributed.launching import command, environment, launch

pytestmark = pytest.mark.mpi

PRELUDE = """
import os, signal, sys, time
import trainref.distributed as dist
from reference.distributed.jobs import *
dist.init_parallel_env()
"""


def script(body):
    return ["-c", PRELUDE + textwrap.dedent(body)]


@pytest.mark.parametrize(
    ("on_rank_1", "elsewhere", "words"),
    [
        ("1 / 0", "time.sleep(999)", "ZeroDivisionError: division by zero\nRaised on rank 1 of 3"),
        ("os.kill(os.getpid(), 9)", "dist.barrier()", "signal 9"),
        ("sys.exit(0)", "dist.barrier()", "rank 0, 2 at barrier(); rank 1 at its exit"),
        ("sys.exit('no data')", "dist.barrier()", "no data"),
        (
            "optimizer.state_dict()",
            "train(model, optimizer, [0])",
            "rank 1 at the optimizer's state_dict()",
        ),
        (
            "list(DataLoader([0], collate_fn=lambda _: dist.barrier(), num_workers=1))",
            "dist.barrier()",
            "a fork of",
        ),
    ],
)
def test_the_job_ends_with_the_cause(on_rank_1, elsewhere, words):
    done = launch(3, *script(f"model, optimizer = build(True)\n{on_rank_1} if RANK == 1 else {elsewhere}"))
    assert done.returncode != 0
    assert words in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("ending", "words"), [("1 / 0", "ZeroDivisionError"), ("sys.exit(0)", "rank 1 at its exit")]
)
def test_a_rank_that_ends_before_it_has_joined_ends_the_job(ending, words):
    done = launch(
        2, "-c", f"import sys, trainref.distributed as dist; dist.get_rank() and {ending}; dist.barrier()"
    )
    assert done.returncode != 0
    assert words in done.stderr


def test_a_death_in_a_trainer_is_a_failure_under_gforker(tmp_path):
    mpiexec, *rest = command(2, *script(f"""
        trainer = make_trainer({str(tmp_path)!r}, 9)
        trainer.extend(lambda _: RANK and os.kill(os.getpid(), 9), trigger=(3, "iteration"))
        trainer.run()
    """))  # fmt: skip
    if not shutil.which(forker := f"{mpiexec}.gforker"):
        pytest.skip("needs MPICH's mpiexec.gforker")
    done = subprocess.run([forker, *rest], env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode != 0 and "Killed" in done.stdout + done.stderr


def test_ranks_that_never_join_end_well_and_so_do_their_children():
    child = "[sys.executable, '-c', 'import trainref.distributed']"
    done = launch(
        2, "-c", f"import subprocess, sys, trainref.distributed; subprocess.run({child}, check=True)"
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_a_caught_mismatch_still_ends_the_job():
    done = launch(2, *script("""
        try:
            dist.barrier() if RANK else build(True)
        except RuntimeError:
            pass
    """))  # fmt: skip
    assert done.returncode != 0
    assert "exits out of step" in done.stderr


def snapshot(out):
    newest = max(out.glob("checkpoints/*.pdz"), key=lambda path: int(path.stem.split("_")[-1]))
    return trainref.load(newest, return_numpy=True)


def moments(state):
    return {name: slots["moment2"] for name, slots in state["main_optimizer"]["parameters"].items()}


def test_sigterm_to_one_rank_saves_all_at_one_step(tmp_path):
    done = launch(2, *script(f"""
        trainer = make_trainer({str(tmp_path / "stopped")!r}, 9)
        trainer.extensions["snapshot"].trigger = lambda _: False
        trainer.extend(lambda _: RANK and signal.raise_signal(signal.SIGTERM), trigger=(5, "iteration"))
        trainer.run()
    """))  # fmt: skip
    assert (done.returncode, snapshot(tmp_path / "stopped")["iteration"]) == (143, 5), done.stderr
    done = launch(
        2, *script(f"assert run({str(tmp_path / 'stopped')!r}, 9) == run({str(tmp_path / 'whole')!r}, 9)")
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"])
def test_a_signal_to_the_launcher_leaves_no_rank(tmp_path, signal_number):
    body = script(f"""
        trainer = make_trainer({str(tmp_path)!r}, 10**9)
        trainer.extend(lambda _: RANK or print(flush=True), trigger=(3, "iteration"))
        trainer.run()
    """)
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command(2, *body), env=environment(), **options) as job:
        job.stdout.readline()
        family = psutil.Process(job.pid).children(recursive=True)
        os.kill(job.pid, signal_number)
        assert job.wait(120) != 0
    _, left = psutil.wait_procs(family, timeout=10)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []
    assert snapshot(tmp_path)["iteration"] >= 2


@pytest.mark.parametrize(("first", "second"), [(3, 2), (2, 3), (2, 1), (1, 2)])
def test_a_snapshot_resumes_on_another_number_of_ranks(tmp_path, first, second):
    assert launch(first, *script(f"run({str(tmp_path)!r}, 13)")).returncode == 0
    before = snapshot(tmp_path)
    done = launch(second, *script(f"""
        trainer = make_trainer({str(tmp_path)!r}, 13)
        trainer.run()
        state = trainer.updater.state_dict()
        trainref.save(state, {str(tmp_path)!r} + f"/loaded{{RANK}}.pdz")
        run({str(tmp_path)!r}, 20)
    """))  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert f"the snapshot is from {first} ranks, and this job has {second}" in done.stderr
    for rank in range(second):
        loaded = trainref.load(tmp_path / f"loaded{rank}.pdz", return_numpy=True)
        np.testing.assert_equal(moments(loaded), moments(before))
        np.testing.assert_equal(
            loaded["main_params"]["layers.3.weight"], before["main_params"]["layers.3.weight"]
        )
        assert loaded["loader"]["state"]["sampler_epoch"] == before["epoch"] > 0
    assert (snapshot(tmp_path)["iteration"], len(snapshot(tmp_path).get("ranks", []))) == (20, second - 1)
