"""A job that keeps checkpoints and a log in the ways that its words name: keeping_job.py OUT WORD..."""

import json
import os
import pickle
import random
import shutil
import struct
import sys
import time
import uuid
from pathlib import Path

import numpy as np

OUT, WORDS = Path(sys.argv[1]), set(sys.argv[2:])
STEPS, EVERY = 15, 3
SCORES = {3: 0.9, 6: 0.4, 9: 0.6, 12: 0.7, 15: 0.5}


def publish(data, path):
    (OUT / "draft").write_bytes(data)
    (OUT / "draft").replace(path)


def encoded(state):
    if "opaque" in WORDS:
        state = state | {"weights": state["weights"].tobytes()}
    return pickle.dumps(state | {"time": time.time()})


def load(path):
    state = pickle.loads(path.read_bytes())
    return state | {"weights": np.frombuffer(state["weights"])}


def checkpoints(folder=OUT):
    """Oldest first."""
    return sorted(folder.rglob("ckpt*"), key=lambda path: load(path)["step"])


def numbered_folder(prefix):
    folder = OUT / f"{prefix}_{len(list(OUT.glob(f'{prefix}_*')))}"
    folder.mkdir()
    return folder


class Saver:
    def __init__(self, state):
        self.folder = numbered_folder("version") if "run-folders" in WORDS else OUT
        self.count = 0 if "forgets-counter" in WORDS else len(checkpoints())
        self.rotation = [] if "forgets-rotation" in WORDS else checkpoints(self.folder)
        if "forgets-best" in WORDS:
            state["best"] = 9.0
        if "clears-folder" in WORDS:
            for path in self.rotation[:-1]:
                path.unlink()
        if "saves-at-startup" in WORDS and state["step"]:
            self.write(state)

    def save(self, state):
        score = SCORES[state["step"]] + ("noisy-score" in WORDS and state["drift"] and state["step"] - 12)
        is_best, state["best"] = "best" in WORDS and score < state["best"], min(score, state["best"])
        if is_best and "best-last" not in WORDS:
            publish(encoded({"weights": state["weights"]}), OUT / "best")
        path = self.write(state)
        if is_best and "best-last" in WORDS:
            shutil.copyfile(path, OUT / "best")

    def write(self, state):
        self.count += 1
        name = self.count if "counts" in WORDS else state["step"] if "numbered" in WORDS else ""
        name = uuid.uuid4().hex if "random-names" in WORDS else name
        name = "ab"[state["step"] // EVERY % 2] if "slots" in WORDS else name
        publish(encoded(state), path := self.folder / f"ckpt-{name}")
        self.rotation.append(path)
        while "rotates" in WORDS and len(self.rotation) > 3:
            self.rotation.pop(0).unlink()
        return path


class NoLog:
    def __init__(self, state):
        self.state = state

    def write(self, step, loss):
        pass

    def before_save(self):
        pass


class Text(NoLog):
    name = "train.log"

    def __init__(self, state):
        self.state, self.first, self.began = state, state["step"] + 1, time.monotonic()
        self.path = (numbered_folder("logs") if "new-log" in WORDS else OUT) / self.name
        if "trims" in WORDS and state["step"]:
            os.truncate(state["log"], state["log_size"])
        buffering = -1 if "buffers" in WORDS else 0
        self.file = self.path.open("wb" if "wipes" in WORDS else "ab", buffering=buffering)
        self.file.write(self.banner())

    def banner(self):
        layers = "".join(f"layer {number}: {0.1 * number:.2f} M weights\n" for number in range(1, 4))
        return f"{time.ctime()} starting at step {self.state['step']}\n{layers}".encode()

    def row(self, step, loss):
        speed, memory = 1 / (time.monotonic() - self.began), random.SystemRandom().randrange(900)
        where = "" if "no-counter" in WORDS else f"epoch {step // 4} batch {step % 4}"
        unit = "s/it" if "slow-restart" in WORDS and step == self.first > 1 else "it/s"
        return f"{time.ctime()} {memory} MB {where} loss {loss:.4f} ({speed:.1f} {unit})\n".encode()

    def write(self, step, loss):
        self.file.write(self.row(step, loss))
        if "syncs" in WORDS:
            os.fsync(self.file.fileno())

    def before_save(self):
        if "flushes" in WORDS:
            self.file.flush()
        self.state |= {"log": str(self.path), "log_size": self.file.tell()}


class Csv(Text):
    name = "metrics.csv"

    def banner(self):
        return b"" if self.file.tell() else b"time,loss,step\n"

    def row(self, step, loss):
        return f"{time.time()},{loss},{step}\n".encode()


class JsonLines(Csv):
    def banner(self):
        return json.dumps({"resumed_from": self.state["step"]}).encode() + b"\n"

    def row(self, step, loss):
        return json.dumps({"since_launch": step - self.first, "step": step, "loss": loss}).encode() + b"\n"


class Binary(Csv):
    def banner(self):
        return b""

    def row(self, step, loss):
        return struct.pack("qd", step, loss)


class Events(Text):
    """TensorBoard's format, without the checksums."""

    name = "events"

    def __init__(self, state):
        self.name = f"events.{time.time_ns()}"
        super().__init__(state)

    def record(self, step, field, body):
        event = b"\x09" + struct.pack("d", time.time()) + bytes([16, step, field << 3 | 2, len(body)]) + body
        return struct.pack("<QI", len(event), 0) + event + bytes(4)

    def banner(self):
        purge = self.record(self.state["step"] + 1, 7, b"\x08\x01") if "purges" in WORDS else b""
        return self.record(0, 3, b"brain.Event:2") + purge

    def row(self, step, loss):
        return self.record(step, 5, b"\x0a\x0b\x0a\x04loss\x15" + struct.pack("f", loss))


class JsonList(NoLog):
    def __init__(self, state):
        self.rows = [] if "wipes" in WORDS else state.setdefault("rows", [])

    def write(self, step, loss):
        self.rows.append({"step": step, "loss": loss})
        publish(json.dumps({"run": "a", "history": self.rows}, indent=1).encode(), OUT / "history.json")


def train():
    found = checkpoints()
    state = load(found[-1]) if found else {"step": 0, "weights": np.zeros(400), "best": 9.0}
    state["drift"] = bool(found) and "inexact" in WORDS
    logs = {
        "text": Text,
        "csv": Csv,
        "jsonl": JsonLines,
        "json": JsonList,
        "binary": Binary,
        "events": Events,
    }
    saver, log = Saver(state), next((logs[word] for word in WORDS & logs.keys()), NoLog)(state)
    while state["step"] < STEPS:
        step = state["step"] = state["step"] + 1
        noise = np.random.default_rng(step + 100 * state["drift"]).normal(size=400)
        state["weights"] = 0.9 * state["weights"] + noise
        loss = float(np.abs(state["weights"]).mean())
        if "logs-last" not in WORDS:
            log.write(step, loss)
        if step % EVERY == 0:
            log.before_save()
            saver.save(state)
            if "announces" in WORDS:
                log.file.write(f"saved step {step}\n".encode())
        if "logs-last" in WORDS:
            log.write(step, loss)
    np.save(OUT / "final.npy", state["weights"])


train()
