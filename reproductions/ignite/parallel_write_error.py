"""Ignite 0.5.5: with n_saved=1, a save that fails on rank 0 leaves no checkpoint. Exits with 0 if it does."""

import multiprocessing
import os
import resource
import tempfile
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver

SAVE_FAILED = 3


def run(rank, folder):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    engine = Engine(lambda engine, batch: None)
    saves = Checkpoint({"trainer": engine}, DiskSaver(folder, require_empty=False), n_saved=1)
    engine.add_event_handler(Events.ITERATION_COMPLETED, saves)
    engine.run(range(1))
    torch.distributed.barrier()
    if rank == 0:
        assert list(Path(folder).glob("*.pt"))
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # a full disk
    try:
        engine.run(range(1), max_epochs=2)
    except (OSError, RuntimeError):
        os._exit(SAVE_FAILED)


with tempfile.TemporaryDirectory() as folder:
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, folder)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert ranks[0].exitcode == SAVE_FAILED
    if list(Path(folder).glob("*.pt")):
        raise SystemExit("not reproduced")
print("reproduced")
