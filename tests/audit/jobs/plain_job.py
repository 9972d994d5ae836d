"""A script that is not shaped for the audit: it saves in the current folder, and resumes with a flag."""

import argparse
import itertools
import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--folder", type=Path, default=Path())
parser.add_argument(
    "--style", default="one-file", choices=["one-file", "numbered", "folders", "new-run", "backup"]
)
parser.add_argument("--resume", type=Path)
parser.add_argument("--resume-if-any", action="store_true")
parser.add_argument("--epochs", type=int, default=4, help="0 for no end")
parser.add_argument("--saves-at-startup", action="store_true")
parser.add_argument("--final", action="store_true")
parser.add_argument("--status", action="store_true")
parser.add_argument("--read", type=Path, action="append", default=[])
parser.add_argument("--fault", default="", choices=["", "forgets-momentum", "in-place", "swallows"])
options = parser.parse_args()
folder, began = options.folder, time.time()
if options.style == "new-run":
    folder /= f"runs/version_{len(list(folder.glob('runs/version_*')))}"
folder.mkdir(parents=True, exist_ok=True)


def write(path, **arrays):
    temporary = path if options.fault == "in-place" else path.with_name(f"{path.name}.tmp")
    with temporary.open("wb") as file:
        np.savez(file, **arrays)
    temporary.replace(path)


def save():
    # Beside the weights is what a correct restart changes: its flags, its clock and its list of losses.
    state = {"weights": weights, "momentum": momentum, "epoch": epoch + 1, "losses": losses}
    state |= {"arguments": " ".join(sys.argv), "seconds": time.time() - began, "began_at": start}
    if options.style == "folders":
        shutil.rmtree(folder / "draft", ignore_errors=True)
        (folder / "draft").mkdir()
        write(folder / "draft" / "state.npz", **state)
        (folder / "draft" / "epoch.json").write_text(json.dumps(epoch))
        (folder / "draft").rename(folder / f"checkpoint-{epoch + 8}")
    elif options.style == "backup":
        if (folder / "last.npz").exists():
            (folder / "last.npz").replace(folder / "previous.npz")
        np.savez(folder / "last.npz", **state)
        return
    else:
        write(folder / ("last.npz" if options.style == "one-file" else f"epoch-{epoch + 8}.npz"), **state)
    write(folder / "best.npz", **state | {"padding": np.zeros(99, "int8")})


scale = 1 + sum(len(path.read_bytes()) for path in options.read) % 7
weights, momentum, start, losses = np.zeros(500), np.zeros(500), 0, []
if options.resume_if_any and options.style == "one-file" and (folder / "last.npz").exists():
    options.resume = folder / "last.npz"
elif options.resume_if_any:
    options.resume = max(folder.glob("epoch-*.npz"), key=lambda path: int(path.stem[6:]), default=None)
if options.resume:
    if options.style == "folders":
        json.loads((options.resume / "epoch.json").read_text())
    saved = np.load(options.resume / "state.npz" if options.style == "folders" else options.resume)
    weights, start = saved["weights"], int(saved["epoch"])
    momentum = momentum if options.fault == "forgets-momentum" else saved["momentum"]
if start and options.saves_at_startup:
    epoch = start - 1
    save()
for epoch in range(start, options.epochs) if options.epochs else itertools.count(start):
    for step in range(8):
        momentum = 0.9 * momentum + scale * np.random.default_rng([epoch, step]).normal(size=500)
        weights = weights - 0.1 * momentum
        if options.status:
            (folder / "status.json").write_text(json.dumps({"epoch": epoch, "step": step}))
    losses.append(float(weights.var()))
    time.sleep(0 if options.epochs else 0.05)
    try:
        save()
    except OSError:
        if options.fault != "swallows":
            raise
if options.final:
    write(folder / "model.npz", weights=weights)
    (folder / "summary.json").write_text(json.dumps({"losses": losses, "pid": os.getpid()}))
