"""Time `trainref.save` and `trainref.load` on SeaweedFS, beside PyTorch through s3fs, in turns.

    python perf/object_stores.py [MIB]

It needs `weed` on PATH, and starts it on loopback, with no proxy. The state is float32 tensors of 4 MiB. Each
load is checked to give the saved values. The first round is not counted. Linux only.
"""

import ctypes
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import s3fs
import torch
from peak_memory import MIB, peak_growth

import trainref
from trainconform.harness.waiting import wait_until
from trainconform.stores.environment import isolated
from trainconform.stores.servers import LOOPBACK, end_servers, require_store, start_server

ROUNDS, TARGET = 5, 1.5
OURS, PEER = "trainref", "torch through s3fs"
FIGURES = defaultdict(list)


def measure(work, side, action, server):
    def clocks():
        return np.array([time.perf_counter(), time.process_time(), sum(server.cpu_times()[:2])])

    results = []
    os.sync()
    np.ones(1024 * MIB, np.uint8)  # a virtual machine must get free memory back from its host
    ctypes.CDLL(None).malloc_trim(0)  # or memory that the last side has freed would hide this one's
    before = clocks()
    memory = peak_growth(lambda: results.append(action()))
    FIGURES[work, side].append([*(clocks() - before), memory / MIB])
    return results[0]


def race(mib, server):
    files = s3fs.S3FileSystem()
    files.mkdir("race")
    random = np.random.default_rng(0)
    arrays = {f"layer{index}": random.random((1024, 1024), np.float32) for index in range(mib // 4)}
    ours = {name: trainref.Tensor(array) for name, array in arrays.items()}
    theirs = {name: torch.from_numpy(array) for name, array in arrays.items()}

    def save_with_torch():
        with files.open("race/state.pt", "wb") as file:
            torch.save(theirs, file)

    def load_with_torch():
        with files.open("race/state.pt", "rb") as file:
            return torch.load(file)

    sides = {
        OURS: (
            lambda: trainref.save(ours, "s3://race/state.pdz"),
            lambda: trainref.load("s3://race/state.pdz"),
        ),
        PEER: (save_with_torch, load_with_torch),
    }
    for _ in range(1 + ROUNDS):
        for side, (save, load) in sides.items():
            measure("save", side, save, server)
            loaded = measure("load", side, load, server)
            assert all(np.array_equal(loaded[name].numpy(), array) for name, array in arrays.items())
            del loaded
        files.rm(["race/state.pdz", "race/state.pt"])


def report():
    for work in ("save", "load"):
        medians = {
            side: [statistics.median(column) for column in zip(*FIGURES[work, side][1:], strict=True)]
            for side in (OURS, PEER)
        }
        ratio = medians[PEER][0] / medians[OURS][0]
        print(f"{work}: {ratio:.2f} times as fast; target {TARGET}{', MISSED' if ratio < TARGET else ''}")
        for side, (seconds, client, server, memory) in medians.items():
            cpu = f"CPU {client:.2f} s and the server's {server:.2f} s"
            print(f"    {side:<20} {seconds:6.2f} s; {cpu}; memory grew by {memory:.0f} MiB")


def main(mib):
    require_store("seaweedfs")
    with tempfile.TemporaryDirectory() as folder:
        try:
            server = start_server("seaweedfs", Path(folder))
            (empty := Path(folder, "empty")).mkdir()
            environment = isolated(os.environ, f"http://{LOOPBACK}:{server.port}", empty)
            os.environ.clear()
            os.environ.update(environment)
            if not wait_until(server.is_listening, 120):
                sys.exit("SeaweedFS did not start")
            race(mib, psutil.Process(server.process.pid))
        finally:
            end_servers()
    print(f"{mib} MiB on {server.description}, medians of {ROUNDS} rounds")
    report()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 512)
