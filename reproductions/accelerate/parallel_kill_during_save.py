"""Accelerate 1.16.0: if rank 0 is killed during a save on two ranks, load_state() picks the torn folder.

It raises, though an older checkpoint is whole. Exits with 0 if it does.
"""

import multiprocessing
import os
import signal
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration


def start(folder):
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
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
        accelerator.register_save_state_pre_hook(lambda *_: signal.raise_signal(signal.SIGKILL))
    accelerator.save_state()


with tempfile.TemporaryDirectory() as folder:
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, folder)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert ranks[0].exitcode == -signal.SIGKILL
    start(folder).load_state(f"{folder}/checkpoints/checkpoint_0")
    try:
        start(folder).load_state()
    except FileNotFoundError as error:
        print(error)
    else:
        raise SystemExit("not reproduced")
print("reproduced")
