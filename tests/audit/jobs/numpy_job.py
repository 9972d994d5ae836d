"""A sound job, in several styles, into which one fault can be switched."""

import argparse
import contextlib
import hashlib
import io
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
import uuid
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("out", type=Path)
parser.add_argument("--style", default="one-file")
parser.add_argument("--format", default="npz")
parser.add_argument("--fault", default="")
parser.add_argument("--resume", action="store_true")
ARGS = parser.parse_args()
OUT, STYLE, FAULT = ARGS.out, ARGS.style, ARGS.fault
STEPS, EVERY, BATCHES, ROW_BYTES = 15, 3, 4, 40


def digest(state):
    parts = b"".join(np.asarray(state[name]).tobytes() for name in sorted(state) if name != "digest")
    return np.frombuffer(hashlib.sha256(parts).digest(), np.uint8)


def write(state, path):
    state = state | {"digest": digest(state)}
    if ARGS.format == "safetensors":
        from safetensors.numpy import save_file

        save_file(state, path)
    elif ARGS.format == "h5":
        import h5py

        with h5py.File(path, "w") as file:
            file.update(state)
    elif ARGS.format == "zarr":
        for name, value in state.items():
            zarr(path / name, create=True, dtype=value.dtype, shape=value.shape).write(value).result()
    else:
        with path.open("wb") as file:
            if ARGS.format == "npz":
                np.savez(file, **state)
            elif ARGS.format == "json":
                file.write(json.dumps({k: [v.dtype.str, v.tolist()] for k, v in state.items()}).encode())
            else:
                pickle.dump(state, file)
    for each in [path, *path.rglob("*")] if path.is_dir() else [path]:
        sync(each)


def read(path):
    if ARGS.format == "safetensors":
        from safetensors.numpy import load_file

        state = load_file(path)
    elif ARGS.format == "h5":
        import h5py

        with h5py.File(path) as file:
            state = {name: file[name][()] for name in file}
    elif ARGS.format == "zarr":
        state = {each.name: zarr(each).read().result() for each in path.iterdir()}
    elif ARGS.format == "json":
        state = {name: np.array(data, dtype) for name, (dtype, data) in json.loads(path.read_text()).items()}
    elif ARGS.format == "npz":
        state = dict(np.load(io.BytesIO(path.read_bytes())))
    else:
        state = pickle.loads(path.read_bytes())
    if FAULT != "no-checksum" and not np.array_equal(state["digest"], digest(state)):
        raise ValueError(f"{path.name} is damaged")
    return {name: value for name, value in state.items() if name != "digest"}


def zarr(path, **options):
    import tensorstore

    return tensorstore.open({"driver": "zarr", "kvstore": f"file://{path}"}, **options).result()


def sync(path):
    if FAULT != "no-sync" and not (FAULT == "no-folder-sync" and path.is_dir()):
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def publish(state, path):
    if FAULT == "deletes-first":
        path.unlink(missing_ok=True)
    draft = path if FAULT == "in-place" else OUT / "draft"
    if STYLE == "random-names":
        draft = Path(tempfile.mkstemp(dir=OUT)[1])
    if draft.is_dir():
        shutil.rmtree(draft)
    write(state, draft)
    if STYLE == "backup" and path.exists():
        path.replace(OUT / "backup")
    draft.replace(path)
    sync(OUT)


def numbered():
    key = str if FAULT == "sorts-as-text" else lambda path: int(path.name.split("-")[1])
    return sorted(OUT.glob("*step-*" if FAULT == "takes-drafts" else "step-*"), key=key)


def save(state):
    step = int(state["step"][0])
    if FAULT == "two-files":
        publish({"weights": state.pop("weights")}, OUT / "model")
    if STYLE in ("folders", "rotating", "random-names"):
        target = OUT / (f"step-{step}" + (f"-{uuid.uuid4().hex}" if STYLE == "random-names" else ""))
        if STYLE == "folders":
            draft = OUT / f".{target.name}"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            write({"weights": state.pop("weights")}, draft / "model")
            write(state, draft / "rest")
            sync(draft)
            draft.rename(target)
            sync(OUT)
        else:
            publish(state, target)
        ours = [path for path in numbered() if FAULT != "forgets-rotation" or path not in INHERITED]
        for old in ours[: -9 if FAULT == "sorts-as-text" else -1]:
            shutil.rmtree(old) if old.is_dir() else old.unlink()
    else:
        publish(state, OUT / "checkpoint")


def load():
    if FAULT == "never-resumes" or (STYLE == "needs-flag" and not ARGS.resume):
        return None
    if STYLE == "needs-flag":
        return read(OUT / "checkpoint")
    newest = [path for path in [OUT / "backup", OUT / "checkpoint", *numbered()] if path.exists()][-1:]
    if not newest:
        return None
    if STYLE == "folders":
        return read(newest[0] / "model") | read(newest[0] / "rest")
    return read(newest[0]) | (read(OUT / "model") if FAULT == "two-files" else {})


def save_or_say(state):
    try:
        save(state)
    except OSError as error:
        if STYLE == "logs-errors":
            with (OUT / "train.log").open("a") as log:
                print("could not save:", error, file=log)
        elif STYLE == "retries":
            with contextlib.suppress(OSError):
                return save(state)
            save(state)
        elif FAULT != "swallows":
            raise
    return None


def save_elsewhere(state):
    if STYLE == "thread":
        worker = threading.Thread(target=save_or_say, args=(state,))
    else:
        worker = multiprocessing.get_context("fork").Process(target=save_or_say, args=(state,))
    worker.start()
    return worker


def train():
    data = np.random.default_rng(0).normal(size=(BATCHES, 8, 300))
    rng = np.random.default_rng(None if FAULT == "unseeded" else 1)
    weights, velocity, step, position, saver = np.zeros(300), np.zeros(300), 0, 0, None
    if state := load():
        weights, step = state["weights"], int(state["step"][0])
        position = 0 if FAULT == "forgets-position" else step
        step = 0 if FAULT == "forgets-step" else step
        velocity = state.get("optimizer", velocity)
        if "rng" in state:
            rng.bit_generator.state = json.loads(state["rng"].tobytes())
    if FAULT != "repeats-rows" and (OUT / "train.log").exists():
        os.truncate(OUT / "train.log", step * ROW_BYTES)
    while step < STEPS:
        batch = data[position % BATCHES]
        velocity = 0.9 * velocity + batch.T @ (batch @ weights - 1 + rng.normal(size=8))
        weights, step, position = weights - 1e-3 * velocity, step + 1, position + 1
        print(f"{time.ctime()} step {step}")
        with (OUT / "train.log").open("a") as log:
            print(f"{time.time():.6f} loss {np.abs(velocity).mean():.6e}".ljust(ROW_BYTES - 1), file=log)
        if step % EVERY == 0:
            generator = np.frombuffer(json.dumps(rng.bit_generator.state).ljust(200).encode(), np.uint8)
            state = {"weights": weights, "step": np.array([step]), "optimizer": velocity, "rng": generator}
            state.pop({"forgets-optimizer": "optimizer", "forgets-rng": "rng"}.get(FAULT), None)
            if saver:
                saver.join()
            saver = save_elsewhere(state) if STYLE in ("thread", "process") else save_or_say(state)
    if saver:
        saver.join()
    if FAULT == "rounding":
        weights = weights * (1 + 1e-9 * np.random.default_rng().random())
    np.savez(OUT / "final.npz", weights=weights, finished=time.time())


INHERITED = numbered()
if FAULT == "ignores-sigterm":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if FAULT == "stale-lock":
    while (OUT / "lock").exists():
        time.sleep(0.1)
    (OUT / "lock").touch()
train()
(OUT / "lock").unlink(missing_ok=True)
