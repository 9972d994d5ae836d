"""Time a sharded snapshot beside torch.distributed.checkpoint, in turns in the same processes.

    mpiexec -n 2 python perf/sharded_snapshots.py [MIB]

The state is float32 weights and Adam's two moments, in tensors of 4 MiB. The reference shards the moments.
DCP gets that layout, and also FSDP's, in which the weights are sharded too. Both sync their files. Loads are
from the page cache, and are checked to give the saved values. Linux only.
"""

import ctypes
import itertools
import logging
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from mpi4py import MPI
from peak_memory import MIB, peak_growth
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import trainref.distributed as dist
from trainref import nn
from trainref.optimizer import Adam
from trainref.training import Snapshot, StandardUpdater, Trainer

ROUNDS, WIDTH = 5, 1024
WORLD = MPI.COMM_WORLD
OURS, INTO_NEW_MEMORY = "reference", "load, moments not yet allocated"
SECONDS, MEMORY = defaultdict(list), defaultdict(list)


def measure(work, side, action):
    """Note the slowest rank's time, and the largest growth of resident memory."""
    seconds = []

    def timed():
        WORLD.Barrier()
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)

    np.ones(1024 * MIB, np.uint8)  # a virtual machine must get free memory back from its host
    ctypes.CDLL(None).malloc_trim(0)  # or memory that the last side has freed would hide this one's
    MEMORY[work, side].append(max(WORLD.allgather(peak_growth(timed))))
    SECONDS[work, side].append(max(WORLD.allgather(seconds[0])))


def remove(folder):
    WORLD.Barrier()
    if WORLD.rank == 0:
        shutil.rmtree(folder)
        os.sync()
    WORLD.Barrier()


def make_trainer(out, layers, seed, **options):
    values = np.random.default_rng(seed).random((WIDTH, WIDTH), np.float32)
    model = nn.ParameterList([nn.Parameter(values + layer) for layer in range(layers)])
    optimizer = Adam(parameters=model.parameters())
    model = dist.group_sharded_parallel(model, optimizer, "os_g")[0]
    updater = StandardUpdater(model, optimizer, itertools.count())

    def update_core(batch):
        sum(parameter.square().sum() for parameter in model.parameters()).backward()
        optimizer.step()
        optimizer.clear_grad()

    updater.update_core = update_core
    trainer = Trainer(updater, (1, "iteration"), out)
    trainer.extend(Snapshot(max_size=-1, **options), trigger=lambda _: False)
    return trainer


def checksum(arrays):
    return [xxhash.xxh3_64_intdigest(np.ascontiguousarray(array)) for array in arrays]


def reference_checksum(trainer):
    slots = trainer.updater.optimizer._slots
    moments = [each[name].array for each in slots.values() for name in ("moment1", "moment2")]
    return checksum([*moments, *(parameter.array for parameter in slots)])


def reference_round(folder, layers):
    def save(trainer):
        measure("save", OURS, lambda: trainer.get_extension("snapshot")(trainer))

    def save_in_background(trainer):
        snapshot = trainer.get_extension("snapshot")
        # The first save allocates the copy, and later ones reuse it. Each is of a new step: none deletes.
        work = "first " * (trainer.updater.state.iteration == 1) + "background save"
        in_background(work, OURS, lambda: snapshot(trainer), lambda _: snapshot.best_path)

    saved = saving_run(folder, layers, save, 1)
    resumed = make_trainer(folder, layers, seed=1)
    measure("load", OURS, resumed.run)
    assert reference_checksum(resumed) == saved
    del resumed
    remove(folder)
    saving_run(folder, layers, save_in_background, 2, background=True)
    remove(folder)


def saving_run(folder, layers, save, steps, **options):
    """Call `save` at the end of each step, where no extension follows that would have it saved again."""
    trainer = make_trainer(folder, layers, 0, **options)

    def stops(trainer):
        if trainer.updater.state.iteration:
            save(trainer)
        return trainer.updater.state.iteration == steps

    trainer.stop_trigger = stops
    trainer.run()
    return reference_checksum(trainer)


def in_background(work, side, start, finish):
    def both():
        started = time.perf_counter()
        pending = start()
        blocked.append(time.perf_counter() - started)
        finish(pending)

    blocked = []
    measure(f"{work}, to its end", side, both)
    SECONDS[f"{work}, blocking", side].append(max(WORLD.allgather(blocked[0])))


def torch_state(mesh, layers, sharded_keys, seed):
    def tensor(key):
        is_sharded = key in sharded_keys
        local = torch.rand(WIDTH // WORLD.size if is_sharded else WIDTH, WIDTH)
        return DTensor.from_local(local, mesh, [Shard(0)]) if is_sharded else local

    torch.manual_seed(seed)
    return {
        f"{key}.{layer}": tensor(key) for key in ("weight", "moment1", "moment2") for layer in range(layers)
    }


def torch_checksum(state):
    return checksum(
        (each.to_local() if isinstance(each, DTensor) else each).numpy() for each in state.values()
    )


def torch_round(folder, layers, side, sharded_keys, mesh, group):
    state = torch_state(mesh, layers, sharded_keys, 0)
    measure("save", side, lambda: dcp.save(state, checkpoint_id=folder))
    saved, state = torch_checksum(state), torch_state(mesh, layers, sharded_keys, 1)
    measure("load", side, lambda: dcp.load(state, checkpoint_id=folder))
    assert torch_checksum(state) == saved
    # The reference's load allocates the moments, as a restart must.
    state = {key: each if "weight" in key else torch.empty_like(each) for key, each in state.items()}
    measure(INTO_NEW_MEMORY, side, lambda: dcp.load(state, checkpoint_id=folder))
    remove(folder)
    for work in ("first background save", "background save"):
        in_background(
            work,
            side,
            lambda work=work: dcp.async_save(state, checkpoint_id=folder / work, process_group=group),
            lambda future: future.result(),
        )
    remove(folder)


def floor_round(folder, layers):
    """A plain write and fsync of each rank's share."""
    data = np.random.default_rng(0).bytes(3 * 4 * WIDTH * WIDTH // WORLD.size)
    folder.mkdir(exist_ok=True)

    def write():
        with (folder / str(WORLD.rank)).open("wb") as file:
            for _ in range(layers):
                file.write(data)
            file.flush()
            os.fsync(file.fileno())

    measure("save", "write and fsync", write)
    remove(folder)


def report(share):
    print(f"{WORLD.size} ranks, {share / MIB:.0f} MiB each. Median of {ROUNDS}; memory is of a rank's share.")
    SECONDS[INTO_NEW_MEMORY, OURS] = SECONDS["load", OURS]
    for work, side in sorted(SECONDS, key=lambda key: key[0]):
        seconds = SECONDS[work, side]
        median = statistics.median(seconds)
        line = f"{work:<34} {side:<20} {median:6.3f} s ({min(seconds):.3f} to {max(seconds):.3f})"
        line += f"  ratio {median / statistics.median(SECONDS[work, OURS]):5.2f}"
        print(line + (f"  memory {max(MEMORY[work, side]) / share:6.1%}" if MEMORY[work, side] else ""))


def main(mib=1024):
    layers = -(-int(mib) // 12)
    logging.getLogger("trainref").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as own:
        shared = Path(WORLD.bcast(own))
        torch.distributed.init_process_group(
            "gloo", f"file://{shared}/store", rank=WORLD.rank, world_size=WORLD.size
        )
        groups = init_device_mesh("cpu", (WORLD.size,)), torch.distributed.new_group(backend="gloo")
        for _ in range(ROUNDS):
            reference_round(shared / "out", layers)
            torch_round(shared / "out", layers, "DCP, same layout", ("moment1", "moment2"), *groups)
            torch_round(
                shared / "out", layers, "DCP, FSDP's layout", ("weight", "moment1", "moment2"), *groups
            )
            floor_round(shared / "out", layers)
        torch.distributed.destroy_process_group()
        WORLD.Barrier()
    if WORLD.rank == 0:
        report(12 * MIB * layers / WORLD.size)


if __name__ == "__main__":
    main(*sys.argv[1:])
