"""PyTorch 2.13.0: if one rank is killed during a dcp.save into a used folder, neither save loads.

Exits with 0 if the load raises.
"""

import multiprocessing
import os
import signal
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard


class SecondRankIsKilled(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().resolve_data(write_item)


def run(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    model = fully_shard(torch.nn.Linear(1, 4, bias=False), mesh=dist.init_device_mesh("cpu", (2,)))
    dcp.save(model.state_dict(), checkpoint_id=f"{folder}/checkpoint")
    dcp.load(model.state_dict(), checkpoint_id=f"{folder}/checkpoint")
    dcp.save(model.state_dict(), checkpoint_id=f"{folder}/checkpoint", planner=SecondRankIsKilled())


with tempfile.TemporaryDirectory() as folder:
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, folder)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert ranks[1].exitcode == -signal.SIGKILL
    try:
        dcp.load({"weight": torch.zeros(4, 1)}, checkpoint_id=f"{folder}/checkpoint")
    except dcp.CheckpointException as error:
        print(repr(error.failures[0][0]))
    else:
        raise SystemExit("not reproduced")
print("reproduced")
