"""DeepSpeed 0.20.4: a save under the tag that `latest` names overwrites it in place, rank by rank.

A new job in a used folder does that with the default tags. Killed while one rank is slow, it leaves one
shard of each job, and load_checkpoint takes them without a word. Two ranks, on the CPU, with ZeRO stage 2.
"""

import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", LOCAL_SIZE="2")

import deepspeed
import torch

# Compile no op. The one for shared memory serves only inference, and leaves 69 MB a rank in /dev/shm.
deepspeed.ops.__compatible_ops__ = {}
FORK = multiprocessing.get_context("fork")


def run(seed, script):
    """Runs the script on both ranks, and kills them once rank 0 has reported its weights."""
    reports = FORK.Queue()

    def main(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        store = f"file://{Path.cwd()}/store{seed}"
        deepspeed.init_distributed(
            "gloo", auto_mpi_discovery=False, init_method=store, rank=rank, world_size=2
        )
        torch.manual_seed(seed)
        model = torch.nn.Linear(8, 1, bias=False)
        optimizer = torch.optim.Adam(model.parameters())
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        script(engine, lambda: rank or reports.put(model.weight[0].tolist()))
        time.sleep(600)

    ranks = [FORK.Process(target=main, args=(rank,), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    weights = reports.get(timeout=300)
    for rank in ranks:
        rank.kill()
        rank.join()
    return weights


def step(engine):
    engine.backward(engine(torch.ones(1, 8)).square().sum())
    engine.step()


def first_job(engine, report):
    step(engine)
    engine.save_checkpoint("run")
    report()


def second_job(engine, report):
    """Rank 1 is slow to write. The kill comes when rank 0 has written its shard."""
    save = torch.save

    def slow_on_rank_1(state, path, **keywords):
        time.sleep(600 * engine.global_rank)
        save(state, path, **keywords)
        if "optim_states" in str(path):
            report()

    torch.save = slow_on_rank_1
    step(engine)
    engine.save_checkpoint("run")


def restart(engine, report):
    """A step with a learning rate of 0 shows the weights that the shards hold."""
    engine.load_checkpoint("run")
    engine.optimizer.param_groups[0]["lr"] = 0.0
    step(engine)
    report()


with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
    first, second, resumed = run(1, first_job), run(2, second_job), run(3, restart)
print(f"the first job saved  {first}\nthe second job saved {second}\nthe restart has      {resumed}")
is_mixed = first != second and resumed == second[:4] + first[4:]
print("reproduced" if is_mixed else "not reproduced")
sys.exit(not is_mixed)
