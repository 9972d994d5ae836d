"""Time a step on two ranks, beside PyTorch's DDP on gloo, in turns in the same two processes.

    mpiexec -n 2 python perf/two_ranks.py

Each rank has one compute thread. All sides start from the same weights and data, and must give the same loss.
"""

import os
import statistics
import tempfile
import time

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import numpy as np
import torch
from mlp import problem, reference_steps, torch_model, torch_steps
from mpi4py import MPI

import trainref
import trainref.distributed as dist

ROUNDS, STEPS = 15, 20
WORLD = MPI.COMM_WORLD


def sharded(model, optimizer):
    return dist.group_sharded_parallel(model, optimizer, "os_g")[0]


def sides(hidden):
    weights, inputs, labels = problem(hidden, data_seed=WORLD.rank)
    ddp = torch.nn.parallel.DistributedDataParallel(torch_model(weights), gradient_as_bucket_view=True)
    return {
        "torch DDP, fused Adam": torch_steps(ddp, inputs, labels),
        "DataParallel": reference_steps(
            weights, inputs, labels, lambda model, _: trainref.DataParallel(model)
        ),
        "stage 2": reference_steps(weights, inputs, labels, sharded),
    }


def seconds_per_step(steps):
    WORLD.Barrier()
    started = time.perf_counter()
    steps(STEPS)
    return max(WORLD.allgather(time.perf_counter() - started)) / STEPS


def compare(hidden):
    runs = sides(hidden)
    losses = [steps(3).item() for steps in runs.values()]
    np.testing.assert_allclose(losses, losses[0], rtol=1e-3)
    rounds = [[seconds_per_step(steps) for steps in runs.values()] for _ in range(ROUNDS)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, median in zip(runs, medians, strict=True):
        if WORLD.rank == 0:
            print(f"784-{hidden}-10  {name:<22} {median * 1e3:7.3f} ms  ratio {medians[0] / median:.2f}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{WORLD.bcast(folder)}/store"
        torch.distributed.init_process_group("gloo", store, rank=WORLD.rank, world_size=WORLD.size)
        for hidden in (10, 1024):
            compare(hidden)
        torch.distributed.destroy_process_group()
        WORLD.Barrier()


if __name__ == "__main__":
    main()
