"""MMEngine 0.10.7: if rank 0 of two is killed as it rewrites last_checkpoint, every restart fails.

Exits with 0 if that shows.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.runner import Runner

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # or no checkpoint loads on torch 2.6 or later


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs, mode):
        return {"loss": (self.weight * inputs).sum()}


def train(folder, steps):
    on_ranks = torch.distributed.is_initialized()
    saves = {"type": "CheckpointHook", "by_epoch": False, "interval": 1, "max_keep_ckpts": 2}
    Runner(
        MMDistributedDataParallel(Model()) if on_ranks else Model(),
        folder,
        train_dataloader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4))),
        train_cfg={"by_epoch": False, "max_iters": steps},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        default_hooks={"checkpoint": saves},
        resume=True,
        launcher="pytorch" if on_ranks else "none",
        log_level="ERROR",
    ).train()


def open_and_die(path, mode="r", *arguments, real_open=open, **keywords):
    is_rewritten = str(path).endswith("last_checkpoint") and mode == "w" and Path(path).exists()
    file = real_open(path, mode, *arguments, **keywords)
    if is_rewritten:
        signal.raise_signal(signal.SIGKILL)
    return file


def run(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with mock.patch("builtins.open", open_and_die):
        train(folder, 2)


with tempfile.TemporaryDirectory() as folder:
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, folder)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert ranks[0].exitcode == -signal.SIGKILL
    try:
        train(folder, 3)
    except FileNotFoundError as error:
        print(f"the restart raises {error!r}")
    else:
        sys.exit("the restart succeeds")
print("reproduced")
