"""A random rank of one job is killed again and again. `tox -e soak` makes it 500 kills."""

import json
import os
import random
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from reference.distributed.launching import command, environment, shared_memory_of

KILLS = int(os.environ.get("SOAK_RANK_KILLS", 4))
JOB = Path(__file__).with_name("soak_job.py")


def noted(folder, name):
    return [line for path in sorted(folder.glob(f"{name}.*")) for line in path.read_text().split()]


def start(folder, ranks, out, steps, **options):
    for path in folder.glob("*.[0-9]"):
        path.unlink()
    with (folder / "output").open("w") as output:
        return subprocess.Popen(
            command(ranks, JOB, out, steps, json.dumps(options)),
            cwd=folder,
            env=environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )


def wait_for(job, folder, name, count):
    while len(noted(folder, name)) < count:
        assert job.poll() is None, (folder / "output").read_text()
        time.sleep(0.002)


def start_and_kill(folder, ranks, chance):
    options = {"background": chance.random() < 0.4, "saves_twice": chance.random() < 0.3}
    with start(folder, ranks, "killed", 0, **options) as job:
        try:
            wait_for(job, folder, "pid", ranks)
            processes = [psutil.Process(int(pid)) for pid in noted(folder, "pid")]
            litter = shared_memory_of(processes[0].pid)
            # Most kills wait for training to begin. The rest land in the resume itself.
            if is_training := chance.random() < 0.8:
                wait_for(job, folder, "began", ranks)
            time.sleep(chance.uniform(0, 0.15 if is_training else 0.02))
            assert job.poll() is None, (folder / "output").read_text()
            chance.choice(processes).kill()
            assert job.wait(60) != 0
        finally:
            job.kill()
    while any(map(is_alive, processes)):
        time.sleep(0.01)
    for path in litter:
        path.unlink(missing_ok=True)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def newest_saved(folder):
    return max((int(path.stem.rpartition("_")[2]) for path in folder.glob("killed/*/snap*.pdz")), default=0)


def final_bits(folder, ranks, out, steps):
    assert start(folder, ranks, out, steps).wait(1200) == 0, (folder / "output").read_text()
    return noted(folder, "bits")


@pytest.mark.mpi
@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_kills_of_a_random_rank_lose_no_finished_save_and_change_no_bit(tmp_path, ranks):
    chance, kills, mid_save = random.Random(ranks), KILLS // 2, 0
    for number in range(kills):
        saved = newest_saved(tmp_path)
        start_and_kill(tmp_path, ranks, chance)
        assert set(noted(tmp_path, "began")) <= {str(saved)}, f"start {number} did not begin at {saved}"
        finished = max([saved, *map(int, noted(tmp_path, "saved"))])
        assert newest_saved(tmp_path) >= finished, f"kill {number} lost the snapshot of step {finished}"
        mid_save += len(list(tmp_path.glob("killed/checkpoints/*"))) > 3
    steps = newest_saved(tmp_path) + 5
    found = final_bits(tmp_path, ranks, "killed", steps)
    assert len(found) == ranks and found == final_bits(tmp_path, ranks, "straight", steps)
    left = sorted(path.suffix for path in tmp_path.glob("killed/checkpoints/*"))
    assert left == [".jsonl", ".pdz", ".shards"]
    print(f"{ranks} ranks: {kills} kills, {mid_save} of them inside a save; {steps} steps; the same bits")
