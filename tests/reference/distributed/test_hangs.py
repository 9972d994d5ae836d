"""The ranks that wait for a hung one say so, and end the job. One that is only slow is waited for."""

import datetime
import re
import textwrap

import pytest

import trainref.distributed as dist
from reference.distributed.launching import launch
from trainref.distributed.timeouts import Timeouts

PRELUDE = """
import atexit, os, signal, sys, time
import trainref.distributed as dist
from reference.distributed.hangs import *
from reference.distributed.jobs import *
"""
mpi, slow = pytest.mark.mpi, pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run the lines as job.py, in which the first has the number 10."""
    monkeypatch.chdir(tmp_path)

    def run(ranks, body, **environment):
        (tmp_path / "job.py").write_text(PRELUDE + "\n" * 4 + textwrap.dedent(body).lstrip())
        return launch(ranks, "job.py", timeout=90, **environment)

    return run


def assert_failed_saying(done, pattern):
    assert done.returncode not in (0, 143), done.stderr
    assert re.search(pattern, done.stderr), done.stderr


def saved(folder):
    return [path.name for path in folder.glob("out/checkpoints/*.pdz")]


@mpi
@pytest.mark.parametrize(
    ("ranks", "late", "how", "whereabouts"),
    [
        (3, 1, "sleeps", r"is at \S+hangs.py:\d+ in sleeps"),
        (2, 0, "freezes", "does not answer"),
        pytest.param(2, 1, "spins", r"is at \S+hangs.py:\d+ in spins", marks=slow),
        pytest.param(2, 1, "holds_the_gil", "does not answer", marks=slow),
        pytest.param(3, 2, "freezes", "does not answer", marks=slow),
    ],
)
def test_the_timeout_ends_the_job_and_names_the_rank_and_both_lines(run, ranks, late, how, whereabouts):
    done = run(ranks, f"""
        loss = build(False)[0](rows(0))
        dist.barrier(), dist.init_parallel_env(timeout=2)
        {how}() if RANK == {late} else loss.backward()
    """)  # fmt: skip
    waiting = rf"has waited \d+ s for rank {late}, at the end of backward\(\) \(\S*job.py:12 in <module>\)"
    assert_failed_saying(done, rf"{waiting}\. Rank {late} {whereabouts}.* TRAINREF_TIMEOUT")


@mpi
@slow
@pytest.mark.parametrize(
    ("method", "call", "operation"),
    [
        ("broadcast", "build(False)", "the wrapping of a model"),
        ("all_to_all", "train(model, optimizer, [0])", "the averaging of model 2's gradients"),
        ("all_gather", "dist.all_reduce(trainref.ones([9]))", "all_reduce()"),
        (
            "exchange",
            "g = current_group(); g.send_object('a save', 1, 0) if RANK else g.receive_object('a save', 1)",
            "a save",
        ),
        ("broadcast", "current_group().broadcast_object('a resume', 1)", "a resume"),
        ("all_to_all", "pass", "its exit"),
    ],
)
def test_a_hang_inside_an_operation_ends_the_job(run, method, call, operation):
    late = 0 if method == "broadcast" else 1
    done = run(2, f"""
        model, optimizer = build(True)
        dist.barrier(), dist.init_parallel_env(timeout=2)
        if RANK == {late}:
            current_group()._transport.{method} = lambda *_: sleeps()
        {call}
    """)  # fmt: skip
    assert_failed_saying(done, f"for rank {late}, at {re.escape(operation)}")


@mpi
@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("sleeps() if RANK else dist.barrier()", r"for rank 1, at the start of the job \(\S*job.py:10 "),
        pytest.param(
            "dist.barrier(); RANK and sleeps()",
            r"for rank 1, at its exit\. Rank 1 is at",
            marks=slow,
        ),
        pytest.param(
            "RANK and atexit.register(sleeps); dist.barrier()",
            r"Rank 1 has kept the job waiting for \d+ s, at an exit handler \(\S+ in sleeps",
            marks=slow,
        ),
    ],
)
def test_the_waits_at_the_start_and_the_exit_end_too(run, body, words):
    assert_failed_saying(run(2, body, TRAINREF_TIMEOUT="4"), words)


@mpi
def test_a_slow_rank_is_reported_and_waited_for(run):
    done = run(2, """
        dist.barrier(), report_after(1.5)
        RANK or until_others_have_waited(2.5)
        dist.barrier()
    """)  # fmt: skip
    assert done.returncode == 0, done.stderr
    assert re.search(
        r"Rank 1 has waited \d+ s for rank 0, at barrier\(\) .* The timeout is 1800 s", done.stderr
    )


@mpi
@slow
def test_a_rank_may_work_on_alone_past_the_timeout_when_the_others_are_done(run):
    done = run(2, """
        dist.barrier(), dist.init_parallel_env(timeout=3)
        RANK or until_others_have_waited(5, lambda: Net()(rows(0)))
    """)  # fmt: skip
    assert (done.returncode, done.stderr) == (0, "")


@mpi
@pytest.mark.parametrize(
    ("on_the_hung", "on_the_other"),
    [
        ("signal.raise_signal(signal.SIGTERM)", "None"),
        pytest.param("None", "signal.raise_signal(signal.SIGTERM)", marks=slow),
        pytest.param("None", "signal_in(1, signal.SIGINT)", marks=slow),
    ],
)
def test_a_signal_to_either_rank_ends_a_hung_trainer(run, tmp_path, on_the_hung, on_the_other):
    done = run(2, f"""
        trainer = make_trainer("out", 9)
        def hang(_):
            dist.init_parallel_env(grace=1)
            ({on_the_hung}, sleeps()) if RANK else {on_the_other}
        trainer.extend(hang, trigger=(3, "iteration"))
        trainer.run()
    """)  # fmt: skip
    assert_failed_saying(done, r"for rank 1, at .*job.py:15 .* The job was told to stop")
    assert "snapshot_iter_2.pdz" in saved(tmp_path)


@mpi
@slow
def test_sigterm_ends_a_hung_loop_that_has_a_handler_of_its_own(run):
    done = run(2, """
        signal.signal(signal.SIGTERM, lambda *_: None)
        dist.init_parallel_env(grace=1)
        sleeps() if RANK else (signal_in(1, signal.SIGTERM), dist.barrier())
    """)  # fmt: skip
    assert_failed_saying(done, "The job was told to stop")


@mpi
@pytest.mark.parametrize(
    "work",
    [
        "until_others_have_waited(3, Slow(Net(), [0]).evaluate)",
        pytest.param("os.fsync = slow_sync; trainref.save({}, 'own.pdz')", marks=slow),
    ],
    ids=["evaluation", "save"],
)
def test_after_sigterm_a_rank_at_work_is_waited_for_past_the_grace(run, tmp_path, work):
    done = run(2, f"""
        class Slow(Evaluator):
            def evaluate_core(self, batch):
                time.sleep(0.2)
        def slow_sync(_, sync=os.fsync):
            os.fsync = sync
            until_others_have_waited(3)
        def be_late(_):
            dist.init_parallel_env(grace=2)
            signal.raise_signal(signal.SIGTERM)
            if RANK == 0:
                {work}
        trainer = make_trainer("out", 9)
        trainer.extend(be_late, trigger=(3, "iteration"))
        trainer.run()
    """)  # fmt: skip
    assert done.returncode == 143, done.stderr
    assert "snapshot_iter_3.pdz" in saved(tmp_path)


@mpi
@slow
def test_a_loader_that_waits_for_a_hung_worker_is_not_at_work(run):
    done = run(2, """
        from trainref.distributed.signals import request_stop
        dist.init_parallel_env(grace=2), request_stop()
        list(DataLoader([0], collate_fn=lambda _: sleeps(), num_workers=1)) if RANK else dist.barrier()
    """)  # fmt: skip
    assert_failed_saying(done, r"Rank 1 is at \S*job.py:12 .* The job was told to stop")


@mpi
@pytest.mark.cupy
@pytest.mark.parametrize(
    "fault",
    [
        "RANK and setattr(nccl, 'all_gather', lambda _: sleeps())",
        "nccl.mark = lambda: lambda: False",  # the call returns, and the GPU never ends it
    ],
    ids=["in the call", "on the GPU"],
)
def test_a_hang_in_nccl_ends_the_job(run, fault):
    done = run(2, f"""
        from reference.distributed import gpus
        gpus.start("a-stand-in-each")
        dist.all_reduce(trainref.ones([2]))
        nccl = current_group()._nccl
        dist.barrier(), dist.init_parallel_env(timeout=2)
        {fault}
        dist.all_reduce(trainref.ones([2]))
        sleeps()
    """)  # fmt: skip
    assert_failed_saying(done, r"at all_reduce\(\) .* That is the timeout")


@mpi
def test_a_script_may_finalize_mpi_itself(run):
    done = run(2, """
        dist.barrier()
        from mpi4py import MPI
        RANK and MPI.Finalize()
    """)  # fmt: skip
    assert (done.returncode, done.stderr) == (0, "")


def test_limits_are_seconds_above_zero(monkeypatch):
    dist.init_parallel_env(timeout=datetime.timedelta(hours=2), grace=float("inf"))
    for value, error in [(0, ValueError), (float("nan"), ValueError), ("9", TypeError), (True, TypeError)]:
        with pytest.raises(error, match="timeout must be"):
            dist.init_parallel_env(timeout=value)
    monkeypatch.setenv("TRAINREF_GRACE", "90")
    assert Timeouts().with_environment() == (1800, 90)
    monkeypatch.setenv("TRAINREF_TIMEOUT", "1h")
    with pytest.raises(ValueError, match="TRAINREF_TIMEOUT must be a number of seconds above 0, found '1h'"):
        Timeouts().with_environment()
