"""The strict deviations of PyTorch 2.13.0's DCP, by clause: `python strict.py crash.bit-flip [CLAUSE ...]`.

It exits with 0 if each shows. Each core deviation has a script of its own.
"""

import contextlib
import errno
import multiprocessing
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard

SHARD = Path("checkpoint/__0_0.distcp")


def save(weight):
    dcp.save({"weight": weight}, checkpoint_id="checkpoint")


def load(like):
    state = {"weight": torch.zeros_like(like)}
    dcp.load(state, checkpoint_id="checkpoint")
    return state["weight"]


def fails(action, weight):
    try:
        action(weight)
    except dcp.CheckpointException as error:
        print(repr(error.failures[0][0]))
        return True
    return False


def keeps_last_good():
    save(weight := torch.ones(4))
    save(weight * torch.nan)
    return load(weight).isnan().all()


def synced_before_delete():
    """At the first sync of a second save, the first save's data is already gone from the folder."""
    save(weight := torch.rand(4))
    is_there = []

    def look(_descriptor):
        files = Path("checkpoint").iterdir()
        is_there.append(any(weight.numpy().tobytes() in file.read_bytes() for file in files))

    look(None)
    with mock.patch.object(os, "fsync", look):
        save(weight + 1)
    return is_there[:2] == [True, False]


def power_cut():
    """Two files are synced and no folder, so the rename may be undone after the save has returned."""
    synced = []
    with mock.patch.object(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_mode)):
        save(weight := torch.ones(4))
    Path("checkpoint/.metadata").rename("checkpoint/.metadata.tmp")
    return [stat.S_ISREG(mode) for mode in synced] == [True, True] and fails(load, weight)


def sync_error():
    def drop_the_data(descriptor):
        os.ftruncate(descriptor, 0)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    save(weight := torch.ones(4))
    assert not fails(load, weight)
    with mock.patch.object(os, "fsync", drop_the_data):
        assert fails(save, weight + 1)
    return fails(load, weight)


def flip_sign(saved):
    """Of the first element of this tensor in rank 0's shard."""
    data = bytearray(SHARD.read_bytes())
    data[data.index(saved.numpy().tobytes()) + 3] ^= 0x80
    SHARD.write_bytes(data)


def bit_flip():
    save(weight := torch.rand(4096) + 1)
    flip_sign(weight)
    return (load(weight) != weight).sum() == 1


def save_twice_on_rank(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    model = fully_shard(torch.nn.Linear(1, 4, bias=False), mesh=dist.init_device_mesh("cpu", (2,)))
    for value, folder in [(1, "earlier"), (2, "checkpoint")]:
        torch.nn.init.constant_(model.weight, value)
        dcp.save(model.state_dict(), checkpoint_id=folder)
    dist.destroy_process_group()


def damaged_shard():
    """Rank 1's shard is swapped for an earlier one, and then a bit of rank 0's is flipped."""
    ranks = [multiprocessing.get_context("fork").Process(target=save_twice_on_rank, args=[n]) for n in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    loads = [load(weight := torch.zeros(4, 1))]
    shutil.copy("earlier/__1_0.distcp", "checkpoint")
    loads.append(load(weight))
    flip_sign(torch.tensor([2.0, 2.0]))
    loads.append(load(weight))
    return [each.flatten().tolist() for each in loads] == [[2, 2, 2, 2], [2, 2, 1, 1], [-2, 2, 1, 1]]


def shows(clause):
    case = globals()[clause.partition(".")[2].replace("-", "_")]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shown = bool(case())
    print(f"{clause}: {'reproduced' if shown else 'not reproduced'}", flush=True)
    return shown


if __name__ == "__main__":
    shown = [shows(clause) for clause in sys.argv[1:]]
    sys.exit(not all(shown) if shown else __doc__)
