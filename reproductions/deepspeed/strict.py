"""DeepSpeed 0.20.4's strict deviations, by clause: `python strict.py crash.bit-flip [CLAUSE ...]`.

It exits with 0 if each shows. Each core deviation has a script of its own.
Ranks are forks, on the CPU, with ZeRO stage 2.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import deepspeed
import torch

# Compile no op. The one for shared memory serves only inference, and leaves 69 MB a rank in /dev/shm.
deepspeed.ops.__compatible_ops__ = {}
FORK = multiprocessing.get_context("fork")
MODEL_FILE = Path("run/global_step2/mp_rank_00_model_states.pt")
SHARD = Path("run/global_step2/zero_pp_rank_1_mp_rank_00_optim_states.pt")


def start(size, function, seconds=600):
    """Forks the ranks. Each puts its number and its result, or its exception as text, in the queue."""
    store, results, ready = (
        Path(tempfile.mkdtemp(dir="."), "store").absolute(),
        FORK.Queue(),
        FORK.Barrier(size),
    )

    def run(rank):
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_SIZE=str(size))
        ready.wait()
        deepspeed.init_distributed(
            "gloo",
            auto_mpi_discovery=False,
            init_method=f"file://{store}",
            timeout=timedelta(seconds=seconds),
            rank=rank,
            world_size=size,
        )
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4)
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=torch.optim.Adam(model.parameters()), config=config
        )
        try:
            results.put((rank, function(engine)))
        except Exception as error:
            results.put((rank, f"raised {error!r:.100}"))

    ranks = [FORK.Process(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for rank in ranks:
        rank.start()
    return ranks, results


def on_ranks(size, function):
    ranks, results = start(size, function)
    by_rank = dict(results.get(timeout=300) for _ in ranks)
    for rank in ranks:
        rank.join()
    return [by_rank[rank] for rank in range(size)]


def weights(engine):
    return torch.cat([each.flatten() for each in engine.module.parameters()]).tolist()


def step(engine):
    engine.backward(engine(torch.ones(1, 4)).square().sum())
    engine.step()
    return weights(engine)


def save_twice(engine):
    for _ in range(2):
        step(engine)
        engine.save_checkpoint("run")
    return weights(engine)


def load(engine):
    engine.load_checkpoint("run")
    return weights(engine)


def load_and_step(engine):
    return load(engine), step(engine)


def flipped(data, values, byte=0):
    """With one bit changed in the first of these weights."""
    data = bytearray(data)
    data[data.index(torch.tensor(values).numpy().tobytes()) + byte] ^= 1
    return data


def truncated_newest():
    on_ranks(1, save_twice)
    os.truncate(MODEL_FILE, MODEL_FILE.stat().st_size // 2)
    (result,) = on_ranks(1, load)
    print(f"global_step1 is whole, and load_checkpoint {result}")
    return isinstance(result, str)


def bit_flip():
    (saved,) = on_ranks(1, save_twice)
    MODEL_FILE.write_bytes(flipped(MODEL_FILE.read_bytes(), saved[:4]))
    (loaded,) = on_ranks(1, load)
    print(f"saved {saved[0]}, loaded {loaded[0]}")
    return isinstance(loaded, list) and loaded != saved


def power_cut():
    """Only the pointer is synced. A power cut may lose its name, or empty the files that it names."""

    def list_syncs(engine):
        synced = []
        os.fsync = os.fdatasync = lambda file: synced.append(Path(f"/proc/self/fd/{file}").resolve().name)
        save_twice(engine)
        return synced

    def step_after_load(engine):
        load(engine)
        return engine.global_steps

    (synced,) = on_ranks(1, list_syncs)
    os.truncate(MODEL_FILE, 0)
    (emptied,) = on_ranks(1, step_after_load)
    Path("run/latest").unlink()
    (lost,) = on_ranks(1, step_after_load)
    print(f"synced: {synced}; with an empty file, a load {emptied}; without latest, it is at step {lost}")
    return all(name.startswith("latest.tmp") for name in synced) and isinstance(emptied, str) and lost == 0


def damaged_shard():
    """Each kind of damage must show."""
    saved, _ = on_ranks(2, save_twice)
    _, stepped = on_ranks(2, load_and_step)[0]
    whole = SHARD.read_bytes()

    SHARD.write_bytes(whole[: len(whole) // 2])
    first, second = on_ranks(2, load)
    print(f"rank 1's shard is cut: it {second}, and rank 0 loads the saved weights: {first == saved}")
    shown = [first == saved and isinstance(second, str)]

    for name, data in [
        ("rank 1's shard is stale", Path(str(SHARD).replace("step2", "step1")).read_bytes()),
        ("a bit of rank 1's shard is flipped", flipped(whole, saved[-4:], byte=2)),
    ]:
        SHARD.write_bytes(data)
        loaded, later = on_ranks(2, load_and_step)[0]
        print(f"{name}: right after the load: {loaded == saved}; after a step: {later == stepped}")
        shown.append(loaded == saved and later != stepped)

    SHARD.write_bytes(whole)
    MODEL_FILE.write_bytes(Path(str(MODEL_FILE).replace("step2", "step1")).read_bytes())
    loaded, later = on_ranks(2, load_and_step)[0]
    print(f"the model's file is stale: it loads, with the saved weights: {loaded == saved}")
    return all(shown) and loaded != saved


def hang_ends_job():
    """The engine's collectives use a copy of the world group, which is made without the timeout."""
    timeout, is_hanging = 10, FORK.Event()

    def hang_on_rank_1(engine):
        step(engine)
        if engine.global_rank == 1:
            is_hanging.set()
            time.sleep(600)
        step(engine)

    ranks, _ = start(2, hang_on_rank_1, timeout)
    has_begun = is_hanging.wait(300)
    ranks[0].join(3 * timeout)
    still_waits = has_begun and ranks[0].is_alive()
    print(f"with a timeout of {timeout} s, rank 0 still waits after {3 * timeout} s: {still_waits}")
    for rank in ranks:
        rank.kill()
        rank.join()
    return still_waits


def main():
    shown = []
    for clause in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            shown.append(globals()[clause.partition(".")[2].replace("-", "_")]())
        print(f"{clause}: {'reproduced' if shown[-1] else 'not reproduced'}", flush=True)
    return 0 if shown and all(shown) else 1


if __name__ == "__main__":
    sys.exit(main())
