"""PyTorch 2.13.0: after a kill during a dcp.save into a used folder, dcp.load silently mixes two saves.

Rank 0 has overwritten its shard and rank 1 has not, and the old .metadata fits both. Exits with 0 if the
loaded weight is half old and half new.
"""

import multiprocessing
import os
import signal
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

FORK = multiprocessing.get_context("fork")
first_has_written = FORK.Event()


class SecondRankIsLate(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        if dist.get_rank() == 1:
            first_has_written.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        written = super().write_data(plan, planner)
        first_has_written.set()
        return written


def run(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    model = fully_shard(torch.nn.Linear(1, 4, bias=False), mesh=dist.init_device_mesh("cpu", (2,)))
    for step, writer in [(1, dcp.FileSystemWriter), (2, SecondRankIsLate)]:
        torch.nn.init.constant_(model.weight, step)
        dcp.save(model.state_dict(), storage_writer=writer(f"{folder}/checkpoint"))


with tempfile.TemporaryDirectory() as folder:
    ranks = [FORK.Process(target=run, args=(rank, folder)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert ranks[1].exitcode == -signal.SIGKILL
    state = {"weight": torch.zeros(4, 1)}
    dcp.load(state, checkpoint_id=f"{folder}/checkpoint")
print(loaded := state["weight"].flatten().tolist())
if loaded != [2, 2, 1, 1]:
    raise SystemExit("not reproduced")
print("reproduced")
