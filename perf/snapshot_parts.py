"""Time the parts of a sharded save that do not shrink with more ranks, as they would be for 1,024.

    mpiexec -n 2 python perf/snapshot_parts.py

The files are real. The 1,024 ranks' messages are copies of one, so their network time is not measured.
"""

import copy
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import trainref.distributed as dist
from trainref import nn
from trainref.distributed.environment import current_group
from trainref.optimizer import Adam
from trainref.serialization.manifest import Manifest, ShardRecord, new_save_id, shard_name, write_manifest
from trainref.storage.atomic import sync_folder
from trainref.training import Snapshot, StandardUpdater, Trainer
from trainref.training.shard_folders import remove_shards

RANKS, TENSORS, ROUNDS = 1024, 300, 9


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def small_saves(out):
    """Whole saves of parameters that are too small for their bytes to count."""
    model = nn.ParameterList([nn.Parameter(np.ones(8, np.float32)) for _ in range(TENSORS)])
    optimizer = Adam(parameters=model.parameters())
    model = dist.group_sharded_parallel(model, optimizer, "os_g")[0]
    updater = StandardUpdater(model, optimizer, itertools.count())

    def update_core(batch):
        sum(parameter.sum() for parameter in model.parameters()).backward()
        optimizer.step()
        optimizer.clear_grad()

    def stops(trainer):
        if updater.state.iteration:
            times.append(seconds(snapshot, trainer))
        return len(times) == ROUNDS

    updater.update_core, snapshot, times = update_core, Snapshot(max_size=1), []
    trainer = Trainer(updater, stops, out)
    trainer.extend(snapshot, trigger=lambda _: False)
    trainer.run()
    return times


def parts(folder):
    record = ShardRecord(2**30, "0" * 32)
    group = copy.copy(current_group())
    group._transport = SimpleNamespace(all_gather_small=lambda own: own * RANKS)
    manifest = Manifest(1, new_save_id(), (record,) * RANKS, {}, True)
    (shards := folder / manifest.folder_name).mkdir()
    files = [shards / shard_name(rank) for rank in range(RANKS)]
    return {
        "decoding an exchange, at most": seconds(group.all_gather_object, "the checksums", record),
        "creating the files, in turn": seconds(lambda: [file.write_bytes(b"x") for file in files]),
        "finding them, and syncing their folder": seconds(
            lambda: [*map(Path.stat, files), sync_folder(shards)]
        ),
        "writing and syncing the manifest": seconds(write_manifest, manifest, folder / "manifest.pdz"),
        "deleting the files": seconds(remove_shards, shards),
    }


def main():
    dist.init_parallel_env()
    with tempfile.TemporaryDirectory() as own:
        folder = Path(current_group().broadcast_object("the folder", own))
        times = {f"a whole save of {TENSORS} tiny parameters, on 2 ranks": small_saves(folder / "out")}
        if dist.get_rank() == 0:
            rounds = [parts(folder) for _ in range(ROUNDS)]
            times |= {name: [each[name] for each in rounds] for name in rounds[0]}
            for name, each in times.items():
                print(f"{name:<50} {statistics.median(each) * 1e3:7.1f} ms")
            print(f"the manifest has {(folder / 'manifest.pdz').stat().st_size} bytes")
        dist.barrier()


if __name__ == "__main__":
    main()
