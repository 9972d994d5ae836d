"""PyTorch 2.13.0: a dcp.save that fails on a full disk destroys the checkpoint that was in its folder.

Exits with 0 if it does.
"""

import resource
import tempfile

import torch
import torch.distributed.checkpoint as dcp


def fails(action, folder):
    try:
        action({"weight": torch.ones(4)}, checkpoint_id=folder)
    except dcp.CheckpointException as error:
        return error.failures[0][0]
    return None


with tempfile.TemporaryDirectory() as folder:
    assert not fails(dcp.save, folder)
    assert not fails(dcp.load, folder)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
    failure = fails(dcp.save, folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert failure
    if not (failure := fails(dcp.load, folder)):
        raise SystemExit("not reproduced")
    print(repr(failure))
print("reproduced")
