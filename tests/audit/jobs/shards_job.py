"""Saves its weights four times, each time as a folder of shards, and keeps the last two."""

import argparse
import json
import os
import shutil
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--mib", type=float, default=0.1)
parser.add_argument("--files", type=int, default=1)
parser.add_argument("--fault", choices=["inexact", "unverified", "late-progress"])
options = parser.parse_args()
out, names = options.out, [f"shard{number}" for number in range(options.files)]
suffix = ".npy" if options.fault == "unverified" else ".npz"


def sync(path):
    os.fsync(descriptor := os.open(path, os.O_RDONLY))
    os.close(descriptor)


def write(path, shard):
    (np.save if suffix == ".npy" else np.savez)(path, shard)
    sync(path)


def read(path):
    return np.load(path) if suffix == ".npy" else np.load(path)["arr_0"]


def write_progress(folder):
    (folder / "progress.json").write_text(json.dumps({"step": step}))
    sync(folder / "progress.json")


def save():
    shutil.rmtree(draft := out / "draft", ignore_errors=True)
    draft.mkdir()
    final, odd = out / f"step-{step:02}", options.files // 3

    for number, (name, shard) in enumerate(zip(names, shards, strict=True)):
        if number == odd:
            write_progress(out if options.fault == "late-progress" else draft)
        write(draft / (name + suffix), shard)
    sync(draft)
    draft.rename(final)
    sync(out)
    for old in sorted(out.glob("step-*"))[:-2]:
        shutil.rmtree(old)


out.mkdir(exist_ok=True)
if saved := sorted(out.glob("step-*")):
    step = int(saved[-1].name.removeprefix("step-"))
    json.loads(((out if options.fault == "late-progress" else saved[-1]) / "progress.json").read_text())
    shards = [read(saved[-1] / (name + suffix)) for name in names]
else:
    step, rng = 0, np.random.default_rng(0)
    shards = [rng.random(int(options.mib * 2**18 / options.files), "float32") for _ in names]
first_step = step if options.fault == "inexact" else 0
while step < 12:
    for shard in shards:
        shard *= 0.9
        shard += step - first_step
    step += 1
    if step % 3 == 0:
        save()
np.savez(out / "final.npz", *shards)
