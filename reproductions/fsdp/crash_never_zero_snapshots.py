"""PyTorch 2.13.0: dcp.save deletes the old .metadata before it renames the new one into place.

A kill between the two leaves a folder from which neither save loads. Exits with 0 if it does.
"""

import os
import signal
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

with tempfile.TemporaryDirectory() as folder:
    dcp.save({"weight": torch.ones(4)}, checkpoint_id=folder)
    dcp.load({"weight": torch.zeros(4)}, checkpoint_id=folder)
    if os.fork() == 0:
        sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), signal.SIGKILL))
        dcp.save({"weight": torch.full([4], 2.0)}, checkpoint_id=folder)
        os._exit(1)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
    assert sorted(path.name for path in Path(folder).iterdir()) == [".metadata.tmp", "__0_0.distcp"]
    try:
        dcp.load({"weight": torch.zeros(4)}, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        print(repr(error.failures[0][0]))
    else:
        raise SystemExit("not reproduced")
print("reproduced")
