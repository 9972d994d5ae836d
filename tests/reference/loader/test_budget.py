"""The tuner's budget, on made-up files of the kernel's."""

import os
import resource
import time

import pytest

from reference.loader.datasets import Calling, flat, holdings
from trainref import autotune
from trainref.io import DataLoader, budget, limits
from trainref.io.budget import WorkerBudget

MIB = 1 << 20


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    """Writes files under made-up /proc and /sys/fs/cgroup folders. The machine has 64 cores and 64 GiB."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(limits, "PROC", tmp_path / "proc")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    set_limits(monkeypatch)
    write({"proc/meminfo": f"MemAvailable: {64 * MIB} kB", "proc/self/fd/0": ""})
    return write


def set_limits(monkeypatch, **soft):
    chosen = {getattr(resource, f"RLIMIT_{name}"): value for name, value in soft.items()}
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (chosen.get(kind, resource.RLIM_INFINITY), 0))


VERSION_2 = {
    "proc/self/cgroup": "0::/pod/job",
    "cgroup/pod/job/memory.max": "max",
    "cgroup/pod/job/cpu.max": "max 100000",
    "cgroup/pod/job/pids.max": "max",
    "cgroup/pod/job/pids.current": 5,
    "cgroup/pod/memory.max": 2000 * MIB,
    "cgroup/pod/memory.high": 1000 * MIB,
    "cgroup/pod/memory.current": 900 * MIB,
    "cgroup/pod/memory.stat": f"active_file {100 * MIB}\ninactive_file {200 * MIB}\nshmem {50 * MIB}",
    "cgroup/pod/cpu.max": "250000 100000",
    "cgroup/pod/pids.max": 100,
    "cgroup/pod/pids.current": 30,
}
# The container is told its path on the host.
VERSION_1 = {
    "proc/self/cgroup": "3:pids:/docker/1\n2:cpu,cpuacct:/docker/1\n1:memory:/docker/1",
    "cgroup/memory/memory.limit_in_bytes": 1000 * MIB,
    "cgroup/memory/memory.usage_in_bytes": 900 * MIB,
    "cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {300 * MIB}",
    "cgroup/cpu,cpuacct/cpu.cfs_quota_us": 250000,
    "cgroup/cpu,cpuacct/cpu.cfs_period_us": 100000,
    "cgroup/cpu,cpuacct/docker/cpu.cfs_quota_us": -1,
    "cgroup/cpu,cpuacct/docker/cpu.cfs_period_us": 100000,
    "cgroup/pids/pids.max": 100,
    "cgroup/pids/pids.current": 30,
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["version 1", "version 2"])
def test_a_containers_limits_are_read(kernel, files):
    kernel(files)
    assert (limits.free_memory(), limits.cores(), limits.free_threads()) == (400 * MIB, 3, 70)
    assert WorkerBudget(prefetch=2).most_workers() == 25


def test_without_the_kernels_files_the_count_stays_modest(kernel, tmp_path):
    (tmp_path / "proc/meminfo").unlink()
    assert WorkerBudget(prefetch=2).most_workers() == 32


def test_a_workers_memory_its_batches_and_the_other_ranks_count(kernel, monkeypatch):
    kernel(
        {"proc/7/smaps_rollup": f"Private_Dirty: {500 * 1024} kB", "proc/7/status": f"VmPTE: {24 * 1024} kB"}
    )

    def most():
        each = WorkerBudget(prefetch=2)
        each.note([7, 8, 9, 10], batch_bytes=100 * MIB)
        return each.most_workers()

    assert most() == (64 + 4) // 4
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert most() == (16 + 4) // 4


def test_only_the_users_own_threads_count_against_its_limit(kernel, monkeypatch):
    set_limits(monkeypatch, NPROC=100)
    mine, theirs = (f"Uid: {os.getuid() + other} 0 0 0\nThreads: 60" for other in (0, 1))
    kernel({"proc/loadavg": "0.1 0.1 0.1 1/120 9", "proc/1/status": theirs, "proc/2/status": mine})
    assert WorkerBudget(prefetch=2).most_workers() == 20


def waiting(length):
    autotune.set_config({"dataloader": {"enable": True, "tuning_steps": 100}})
    return DataLoader(Calling(length, lambda index: time.sleep(0.005) or index))


def test_a_tuned_loader_leaves_half_of_the_free_descriptors(monkeypatch):
    in_use = holdings()[2]
    set_limits(monkeypatch, NOFILE=in_use + 20)
    taken = [holdings()[2] - in_use for _ in waiting(60)]
    assert 0 < max(taken) <= 10


def test_workers_are_shed_when_memory_runs_short(kernel, monkeypatch):
    monkeypatch.setattr(budget, "_WATCH_SECONDS", 0)
    before, loader = holdings()[0], waiting(200)
    batches = iter(loader)
    seen = flat(next(batches) for _ in range(100))
    loader._epochs.tuning._tuner.workers = 4  # whatever the timings were
    seen += flat(next(batches) for _ in range(50))
    assert len(holdings()[0] - before) == 4
    kernel({"proc/meminfo": "MemAvailable: 0 kB"})
    seen += flat(next(batches) for _ in range(30))
    assert loader.num_workers == len(holdings()[0] - before) == 2
    assert seen + flat(batches) == list(range(200))
