"""Accelerate 1.16.0: with total_limit=1, a save that fails on a rank's full disk has deleted the last one.

Exits with 0 if only the torn folder is left, and load_state() raises.
"""

import multiprocessing
import os
import resource
import tempfile
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

SAVE_FAILED = 3


def start(folder):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(2, 2))
    return accelerator


def run(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    accelerator = start(folder)
    accelerator.save_state()
    accelerator.wait_for_everyone()
    if rank == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
    try:
        accelerator.save_state()
    except Exception:
        os._exit(SAVE_FAILED)


with tempfile.TemporaryDirectory() as folder:
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, folder)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert ranks[0].exitcode == SAVE_FAILED
    assert not Path(folder, "checkpoints/checkpoint_0").exists()
    try:
        start(folder).load_state()
    except Exception as error:
        print(f"the restart raises {error!r}")
    else:
        raise SystemExit("not reproduced")
print("reproduced")
