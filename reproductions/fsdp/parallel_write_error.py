"""PyTorch 2.13.0: if one rank's disk fills during a dcp.save into a used folder, neither save loads.

The save rightly raises on both ranks, but the checkpoint before it is gone. Exits with 0 if the load raises.
"""

import multiprocessing
import os
import resource
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

SAVE_FAILED = 3


def run(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
    model = fully_shard(torch.nn.Linear(1, 4, bias=False), mesh=dist.init_device_mesh("cpu", (2,)))
    dcp.save(model.state_dict(), checkpoint_id=f"{folder}/checkpoint")
    dcp.load(model.state_dict(), checkpoint_id=f"{folder}/checkpoint")
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    try:
        dcp.save(model.state_dict(), checkpoint_id=f"{folder}/checkpoint")
    except dcp.CheckpointException:
        dist.barrier()
        os._exit(SAVE_FAILED)


with tempfile.TemporaryDirectory() as folder:
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(rank, folder)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [SAVE_FAILED] * 2
    try:
        dcp.load({"weight": torch.zeros(4, 1)}, checkpoint_id=f"{folder}/checkpoint")
    except dcp.CheckpointException as error:
        print(repr(error.failures[0][0]))
    else:
        raise SystemExit("not reproduced")
print("reproduced")
