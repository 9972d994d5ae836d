"""Each rank syncs its own shard, and rank 0 commits the folder: python -m mpi4py THIS OUT [FAULT]."""

import contextlib
import os
import shutil
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

out, fault, world = Path(sys.argv[1]), "".join(sys.argv[2:]), MPI.COMM_WORLD


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    with contextlib.suppress(*[OSError] * (fault == "ignores-errors")):
        os.fsync(descriptor)
    os.close(descriptor)


def saves():
    return sorted(out.glob("step-*"), key=lambda path: int(path.name[5:]))


def save(step, weights):
    (draft := out / "draft").mkdir(exist_ok=True)
    np.save(shard := draft / f"rank{world.rank}.npy", weights)
    if not (fault == "one-forgets" and world.rank == 1):
        sync(shard)
    world.Barrier()
    if world.rank == 0:
        sync(draft)
        draft.rename(out / f"step-{step}")
        sync(out)
        for old in saves()[:-1]:
            shutil.rmtree(old)
    world.Barrier()


start, weights = 0, np.zeros(500)
for newest in saves()[-1:]:
    start, weights = int(newest.name[5:]), np.load(newest / f"rank{world.rank}.npy")
for step in range(start + 1, 5):
    noise = np.random.default_rng([step, world.rank]).normal(size=500)
    weights = 0.9 * weights + 0.1 * world.allreduce(weights) + noise
    save(step, weights)
total = world.allreduce(weights)
if world.rank == 0:
    np.save(out / "final.npy", total)
