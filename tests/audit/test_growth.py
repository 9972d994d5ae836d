"""An audit's cost follows the job's size. These count runs and bytes; perf/audit_growth.py has the times."""

import errno
import os
import pickle
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from auditing import audited, job, only
from trainconform.audit.inject import restart_cache
from trainconform.audit.inject.injector import Injector
from trainconform.audit.inject.kill_points import SaveKillPoints
from trainconform.audit.inject.samples import sample, size_class
from trainconform.audit.plan import AuditPlan
from trainconform.audit.record import space
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.record.workers import WorkerPool
from trainconform.errors import UsageError
from trainconform.faults import damage
from trainconform.faults.blocks import BlockFolder
from trainconform.faults.content import ContentStore
from trainconform.faults.recorders.history_writer import HistoryWriter
from trainconform.faults.recorders.system_calls import CallInterpreter
from trainconform.faults.strace import SystemCall
from verdicts import needs_strace

MIB = 1 << 20


def test_many_like_files_are_sampled_and_the_odd_ones_are_kept():
    files = [("shard#.npy", 10_000)] * 300
    files[20], files[40], files[60] = ("progress.json", 10_000), ("shard#.npy", 12), ("optimizer.npy", 10_000)
    kept = sample([(at, name, size_class(size)) for at, (name, size) in enumerate(files)])
    assert kept == {0, 20, 40, 60, 151, 299}


def test_files_with_names_of_their_own_are_sampled_by_suffix_and_a_few_are_all_kept():
    assert sample([(at, f"{'w' * (at + 1)}.npy", 0) for at in range(100)]) == {0, 50, 99}
    assert sample([(at, "rank#.pt", 0) for at in range(8)]) == set(range(8))


def test_a_sweep_deletes_only_the_blocks_that_nothing_refers_to(tmp_path):
    blocks = BlockFolder(tmp_path)
    kept = pickle.loads(pickle.dumps(blocks.keep(b"kept")[1:3]))
    blocks.keep(b"dropped")
    blocks.sweep()
    assert (bytes(kept), [path.read_bytes() for path in tmp_path.iterdir()]) == (b"ep", [b"kept"])


def test_a_disk_that_is_really_full_is_recorded(tmp_path):
    writer = HistoryWriter(tmp_path, {}, ContentStore())
    interpreter = CallInterpreter(writer, list)
    for path, name in [(Path(os.devnull), ""), (tmp_path / "file", "file")]:
        with path.open("wb") as file:
            interpreter.see(SystemCall("write", os.getpid(), 1, f'{file.fileno()}, "", 9', -1, "ENOSPC"))
        assert writer.history.out_of_space == name


@pytest.fixture
def pool_for(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def make(*arguments, workers=1):
        plan = AuditPlan(list(map(str, job("shards", *arguments))), ["final.npz"], workers=workers)
        return plan, closing(WorkerPool(plan))

    return make


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.slow
@needs_strace
class TestWithRuns:
    def test_more_files_need_no_more_kill_points(self, pool_for):
        counts = []
        for files in (10, 40):
            plan, opened = pool_for("--files", files)
            with opened as pool:
                baseline = Baseline(plan, pool)
                Injector(plan, pool, baseline).probe()
                counts.append(len(SaveKillPoints(baseline.saves[2], baseline).required(baseline.layout.read)))
        assert counts[0] == counts[1]

    def test_the_one_unsafe_file_among_many_is_found(self, tmp_path):
        command = job("shards", "--files", "30", "--fault", "late-progress")
        result = audited(tmp_path, command, *only("kill-during-save"))["kill-during-save"]
        assert result["outcome"] == "violation"
        assert "progress.json" in result["scenario"]

    def test_workers_share_one_copy_and_keep_no_folder(self, pool_for):
        plan, opened = pool_for("--mib", 2, workers=2)
        with opened as pool:
            baseline = Baseline(plan, pool)
            assert len(baseline.recordings) == 2
            assert 4 * 2 * MIB <= size_of(pool.scratch) < 4.5 * 2 * MIB
        assert not pool.scratch.exists()

    def test_old_restarts_give_up_their_data_and_are_run_again(self, pool_for, monkeypatch):
        monkeypatch.setattr(space, "MIN_BUDGET", 0)
        plan, opened = pool_for("--mib", 1, "--fault", "unverified", workers=None)
        with opened as pool:
            injector = Injector(plan, pool, baseline := Baseline(plan, pool))
            assert len(baseline.recordings) == 1
            state = baseline.history.state_after(baseline.saves[2].last)
            states = [damage.flipped(state, baseline.saves[2].main.name, 1002 + 4 * at) for at in range(8)]
            digests = [injector.restart(each).results["out/final.npz"].content.digest for each in states]
            # The uninterrupted run's five files, and two for each of the last five restarts.
            assert size_of(pool.scratch) < 15.5 * MIB
            count, again = pool.run_count, injector.restart(states[0])
            assert again.results["out/final.npz"].content.digest == digests[0]
            assert (pool.run_count, len(set(digests))) == (count + 1, 8)

    def test_a_packed_restart_keeps_its_files_and_is_not_run_again(self, pool_for, monkeypatch):
        monkeypatch.setattr(restart_cache, "MAX_OPERATIONS", 0)
        plan, opened = pool_for("--fault", "inexact")
        with opened as pool:
            injector = Injector(plan, pool, baseline := Baseline(plan, pool))

            def results():
                runs = map(injector.restart_after, baseline.saves)
                return [run.results["out/final.npz"].content.read() for run in runs]

            first = results()
            injector.restart({})
            count = pool.run_count
            assert (results(), pool.run_count) == (first, count)

    def test_too_little_space_stops_the_audit_after_its_first_run(self, pool_for, monkeypatch, tmp_path):
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=5 * MIB))
        plan, opened = pool_for("--mib", 2)
        with opened as pool, pytest.raises(UsageError) as raised:
            Baseline(plan, pool)
        assert pool.run_count == 1
        assert str(raised.value) == (
            f"not enough space: with a checkpoint of 2.0 MiB, the audit needs at least 16.0 MiB in TMPDIR "
            f"({tmp_path}), which has 13.0 MiB free for it; set TMPDIR to a folder on a larger disk"
        )

    def test_a_store_that_fills_the_disk_stops_the_audit(self, pool_for, monkeypatch):
        def fail(*_):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        monkeypatch.setattr("pathlib.Path.write_bytes", fail)
        plan, opened = pool_for()
        with opened as pool, pytest.raises(UsageError, match=r"TMPDIR \(.*\) filled up"):
            Baseline(plan, pool)
