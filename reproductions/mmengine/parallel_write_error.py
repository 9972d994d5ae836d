"""MMEngine 0.10.7: with max_keep_ckpts=1, a save that fails on rank 0 has deleted the only checkpoint.

Exits with 0 if the restart after such a job on two ranks raises.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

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
    saves = {"type": "CheckpointHook", "by_epoch": False, "interval": 1, "max_keep_ckpts": 1}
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


def run(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    train(folder, 2)


with tempfile.TemporaryDirectory() as folder:
    full = Path(folder, "iter_2.pth")
    full.symlink_to("/dev/full")  # each write fails as on a full disk
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, folder)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert ranks[0].exitcode == 1 and Path(folder, "last_checkpoint").exists()
    full.unlink()
    try:
        train(folder, 3)
    except FileNotFoundError as error:
        print(f"the restart raises {error!r}")
    else:
        sys.exit("the restart succeeds")
print("reproduced")
