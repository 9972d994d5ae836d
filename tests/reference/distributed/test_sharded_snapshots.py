"""Snapshots of which each rank writes its own shard."""

import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

import trainref
from reference.distributed import sharded
from reference.distributed.launching import launch

pytestmark = pytest.mark.mpi

DATA = Path(__file__).with_name("data")


def run(ranks, code, *arguments, succeeds=True, **environment):
    prelude = "from reference.distributed.sharded import *\nout = Path(sys.argv[1])\n"
    done = launch(ranks, "-c", prelude + textwrap.dedent(code), *arguments, **environment)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done


@pytest.mark.parametrize(
    ("ranks", "device"),
    [
        (2, "cpu"),
        pytest.param(3, "cpu", marks=pytest.mark.slow),
        pytest.param(2, "a-stand-in-each", marks=pytest.mark.cupy),
        pytest.param(2, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_every_check_passes_on_all_ranks(tmp_path, ranks, device):
    done = launch(ranks, sharded.__file__, tmp_path, device)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.split() == [check.__name__ for check in sharded.CHECKS]


KILLED = """
    from reference.distributed.launching import shared_memory_of

    rank, event, pattern, times = sys.argv[2:]
    seen = []

    def kill_there(name, arguments):
        if (name, RANK) == (event, int(rank)) and any(Path(str(one)).match(pattern) for one in arguments[:2]):
            seen.append(name)
            if len(seen) == int(times):
                for path in shared_memory_of(os.getpid()):
                    path.unlink()
                os.kill(os.getpid(), 9)

    trainer = make_trainer(out, 4, max_size=1)
    trainer.extend(lambda _: None, trigger=(3, "iteration"), priority=-200)  # so step 3 is saved twice
    sys.addaudithook(kill_there)
    trainer.run()
"""
# The rank dies just before its nth such call, and then this step is the newest that was committed.
KILLS = [
    (1, "open", "*iter_1.*/rank_1.*", 1, 0),
    (0, "open", "*iter_2.*/rank_0.*", 1, 1),
    (0, "os.rename", "snapshot_iter_2.pdz", 1, 1),
    (0, "os.remove", "snapshot_iter_1.pdz", 1, 2),
    (0, "os.remove", "*iter_1.*/rank_*", 2, 2),
    (1, "open", "*iter_3.*/rank_1.*", 2, 3),
    (0, "os.rename", "snapshot_iter_3.pdz", 2, 3),
    (0, "os.remove", "*iter_3.*/rank_*", 1, 3),
]


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_a_kill_at_each_phase_of_a_save_leaves_the_last_committed_step(tmp_path, ranks):
    for number, (*place, _) in enumerate(KILLS):
        assert "signal 9" in run(ranks, KILLED, tmp_path / str(number), *place, succeeds=False).stdout
    run(ranks, f"""
        warnings.simplefilter("error")
        straight = run(out / "straight", 5)
        for number, step in enumerate({[kill[-1] for kill in KILLS]}):
            trainer = make_trainer(out / str(number), 5, max_size=1)
            assert resumed_at(trainer) == step, number
            assert bits(trainer.updater.model) == straight, number
    """, tmp_path)  # fmt: skip
    for number in range(len(KILLS)):
        left = sorted(path.suffix for path in (tmp_path / str(number) / "checkpoints").iterdir())
        assert left == [".jsonl", ".pdz", ".shards"]


def test_the_state_is_exact_from_two_ranks_to_three_to_one(tmp_path):
    code = """
        def state(steps):
            trainer = wide_trainer(out, steps, width=301)
            trainer.updater._reader.loader[:] = trainer.updater.dataloader[:1]  # each step ends an epoch
            trainer.run()
            return trainer.updater.state_dict()

        step = int(sys.argv[2])
        trainref.save(state(step), out / f"loaded_{step}_{RANK}.pdz")
        trainref.save(state(step + 1), out / f"trained_{step + 1}_{RANK}.pdz")
    """
    for step, ranks in enumerate([2, 3, 1], start=1):
        run(ranks, code, tmp_path, step)
    for step, ranks in [(2, 3), (3, 1)]:
        saved = trainref.load(tmp_path / f"trained_{step}_0.pdz", return_numpy=True)
        for rank in range(ranks):
            loaded = trainref.load(tmp_path / f"loaded_{step}_{rank}.pdz", return_numpy=True)
            for key in ("main_params", "main_optimizer"):
                np.testing.assert_equal(loaded[key], saved[key])
    assert [path.name[:16] for path in tmp_path.glob("checkpoints/*.shards")] == ["snapshot_iter_3."]


@pytest.mark.parametrize("sample", ["one_file", "sharded"])
def test_a_stored_snapshot_resumes_and_is_rotated_out(tmp_path, sample):
    """Both are of `jobs.run(out, 7)` on two ranks. The first is from the release that wrote no shards."""
    shutil.copytree(DATA / sample, tmp_path / "job")
    run(2, """
        warnings.simplefilter("error")
        stored = trainref.load(manifest(out, 7), True)
        trainer = make_trainer(out, 7)
        trainer.run()
        trainref.save(trainer.updater.state_dict(), out / f"{RANK}.pdz")
        loaded = trainref.load(out / f"{RANK}.pdz", True)
        own = {**stored["main_params"], **(stored["ranks"][0]["main_params"] if RANK else {})}
        np.testing.assert_equal(dict(loaded["main_params"]), own)
        np.testing.assert_equal(*(each["main_optimizer"]["parameters"] for each in (loaded, stored)))

        straight = run(out / "straight", 8)
        for found, expected in zip(run(out, 8), straight, strict=True):  # another CPU may round otherwise
            np.testing.assert_allclose(np.frombuffer(found, "f4"), np.frombuffer(expected, "f4"), atol=0.02)
        on_first_rank(Path.unlink, shard(out, 8, 1))
        with pytest.warns(UserWarning, match="Resuming from snapshot_iter_7"):
            assert resumed_at(make_trainer(out, 9)) == 7
        assert contents(out)[0] == [8, 9]
    """, tmp_path / "job")  # fmt: skip


def test_a_snapshot_that_was_joined_into_one_file_resumes_exactly(tmp_path):
    run(2, """
        run(out / "first", 3)
        on_first_rank(trainref.save, trainref.load(manifest(out / "first", 3)), manifest(out / "joined", 3))
        trainer = make_trainer(out / "joined", 6)
        assert (resumed_at(trainer), bits(trainer.updater.model)) == (3, run(out / "first", 6))
    """, tmp_path)  # fmt: skip


def test_where_mpi_allows_one_thread_a_background_save_is_a_plain_one(tmp_path):
    done = run(2, """
        trainer = make_trainer(out, 3, background=True)
        trainer.stop_trigger = lambda _: manifest(out, 2).exists()
        threading.Thread = None
        trainer.run()
        assert trainer.updater.state.iteration == 2
    """, tmp_path, MPI4PY_RC_THREAD_LEVEL="funneled")  # fmt: skip
    assert "less than MPI_THREAD_MULTIPLE" in done.stderr


def test_a_background_write_that_hangs_ends_the_job_at_the_timeout(tmp_path):
    done = run(2, """
        import time
        trainer = make_trainer(out, 3, background=True)
        dist.init_parallel_env(timeout=2)
        if RANK:
            trainer.extend(lambda _: setattr(os, "fsync", lambda _: time.sleep(999)))
        trainer.run()
    """, tmp_path, succeeds=False)  # fmt: skip
    assert "the end of a background save" in done.stderr
    assert not list(tmp_path.glob("checkpoints/*.pdz"))
