"""Strict deviations of Orbax 0.12.13 and Grain 0.2.19: `python strict.py crash.bit-flip`.

Exits with 0 if that one shows.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grain
import numpy as np
import orbax.checkpoint as ocp

WEIGHTS = np.random.default_rng(0).uniform(-1, 1, 4096).astype(np.float32)


def manager(keep=3):
    options = ocp.CheckpointManagerOptions(max_to_keep=keep, enable_async_checkpointing=False)
    return ocp.CheckpointManager(Path("run").absolute(), options=options)


def save(job, step):
    return job.save(step, args=ocp.args.StandardSave({"w": WEIGHTS}))


def resume():
    with manager() as job:
        return job.restore(job.latest_step(), args=ocp.args.StandardRestore({"w": WEIGHTS}))["w"]


def save_twice(keep=3):
    with manager(keep) as job:
        return save(job, 1) and save(job, 2)


def tensor_file():
    return max(Path("run/2").rglob("d/*"), key=lambda path: path.stat().st_size)


def bit_flip():
    save_twice()
    assert (resume() == WEIGHTS).all()
    path = tensor_file()
    sound, silent = path.read_bytes(), 0
    for at in range(1000, 13000, 1000):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        with contextlib.suppress(Exception):
            silent += bool((resume() != WEIGHTS).any())
    print(f"{silent} of 12 flips gave other weights, and no error")
    return silent


def truncated_newest():
    save_twice()
    os.truncate(tensor_file(), 1000)
    try:
        resume()
    except Exception as error:
        print(f"raised {type(error).__name__}, though step 1 is there")
        return Path("run/1").exists()


def keeps_last_good():
    with manager(keep=1) as job:
        save(job, 1)
        job.save(2, args=ocp.args.StandardSave({"w": WEIGHTS * np.nan}))
    return not Path("run/1").exists() and np.isnan(resume()).all()


def replace_one():
    return save_twice(keep=1)


def power_cut():
    """Neither the rename that commits a step nor its metadata is synced, so a power cut may undo both."""
    command = ["strace", "-fyo", "trace", "-e", "trace=fsync,fdatasync,sync,syncfs"]
    subprocess.run([*command, sys.executable, __file__, "just.replace-one"], check=True)
    syncs = Path("trace").read_text()
    replace_one()
    Path("run/2").rename("run/2.orbax-checkpoint-tmp")
    with manager() as restart:
        return "/run>" not in syncs and "_METADATA" not in syncs and restart.latest_step() is None


def synced_before_delete():
    calls = "trace=fsync,fdatasync,sync,syncfs,unlink,unlinkat,rmdir"
    command = ["strace", "-fyo", "trace", "-e", calls, sys.executable, __file__, "just.replace-one"]
    subprocess.run(command, check=True)
    lines = Path("trace").read_text().splitlines()
    syncs = "\n".join(line for line in lines if "sync(" in line or "syncfs(" in line)
    deleted = [line for line in lines if "/run/1/" in line and "unlink" in line]
    return deleted and "manifest.ocdbt" in syncs and "_METADATA" not in syncs and "/run>" not in syncs


def second_writer():
    with manager() as first:
        save(first, 1)
        with manager() as second:
            save(second, 5)
        save(first, 2)
    with manager() as restart:
        return restart.latest_step() == 5


def read(transform, workers):
    samples = grain.MapDataset.range(4).seed(0).map(transform).to_iter_dataset(grain.ReadOptions(0, 0))
    return list(samples.mp_prefetch(grain.MultiprocessingOptions(workers)))


def draws_ignore_workers():
    def draws(workers):
        random.seed(0)
        return read(lambda _: __import__("random").random(), workers)

    return draws(0) == draws(0) != draws(1)


def no_short_epoch():
    return read(lambda index: next(iter([])) if index == 2 else index, 0) == [0, 1]


def die_reading():
    readers = grain.MapDataset.range(1000).map(lambda _: __import__("os").getpid())
    batches = iter(readers.to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(1)))
    Path(os.environ["WORKER_FILE"]).write_text(str(next(batches)))
    os.kill(os.getpid(), signal.SIGKILL)


def no_leftovers():
    environment = os.environ | {"WORKER_FILE": str(Path("worker").absolute()), "TMPDIR": str(Path.cwd())}
    command = [sys.executable, __file__, "just.die-reading"]
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    worker = int(Path("worker").read_text())
    time.sleep(20)
    status = Path(f"/proc/{worker}/status")
    alive = status.exists() and "zombie" not in status.read_text()
    if alive:
        os.kill(worker, signal.SIGKILL)
    return alive


if __name__ == "__main__":
    reproduce = globals()[sys.argv[1].partition(".")[2].replace("-", "_")]
    sys.argv[1:] = []
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shown = reproduce()
    print("reproduced" if shown else "not reproduced")
    sys.exit(0 if shown else 1)
