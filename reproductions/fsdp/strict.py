"""The strict deviations of PyTorch 2.13.0's DCP, by clause: `python strict.py crash.bit-flip [CLAUSE ...]`.

It exits with 0 if each shows. Each core deviation has a script of its own.
"""

import contextlib
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp

SHARD = Path("checkpoint/__0_0.distcp")


def save(weight):
    dcp.save({"weight": weight}, checkpoint_id="checkpoint")


def load(like):
    state = {"weight": torch.zeros_like(like)}
    dcp.load(state, checkpoint_id="checkpoint")
    return state["weight"]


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


def bit_flip():
    save(weight := torch.rand(4096))
    data = bytearray(SHARD.read_bytes())
    data[data.index(weight.numpy().tobytes())] ^= 1
    SHARD.write_bytes(data)
    return (load(weight) != weight).sum() == 1


def shows(clause):
    case = globals()[clause.partition(".")[2].replace("-", "_")]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shown = bool(case())
    print(f"{clause}: {'reproduced' if shown else 'not reproduced'}", flush=True)
    return shown


if __name__ == "__main__":
    shown = [shows(clause) for clause in sys.argv[1:]]
    sys.exit(not all(shown) if shown else __doc__)
