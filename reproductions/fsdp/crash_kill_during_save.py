"""PyTorch 2.13.0: after a kill during a dcp.save into a used folder, dcp.load raises.

The save truncates the old shard, and leaves the old .metadata beside it. Exits with 0 if the load raises.
"""

import os
import signal
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp


class KilledAtFirstTensor(dcp.DefaultSavePlanner):
    def resolve_data(self, write_item):
        os.kill(os.getpid(), signal.SIGKILL)


with tempfile.TemporaryDirectory() as folder:
    dcp.save({"weight": torch.ones(4)}, checkpoint_id=folder)
    dcp.load({"weight": torch.zeros(4)}, checkpoint_id=folder)
    if os.fork() == 0:
        dcp.save({"weight": torch.full([4], 2.0)}, checkpoint_id=folder, planner=KilledAtFirstTensor())
        os._exit(1)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
    assert Path(folder, ".metadata").exists()
    try:
        dcp.load({"weight": torch.zeros(4)}, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        print(repr(error.failures[0][0]))
    else:
        raise SystemExit("not reproduced")
print("reproduced")
