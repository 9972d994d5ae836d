"""A job whose checkpoints each have a new key, so none can be read: encrypted_job.py OUT WORD..."""

import json
import os
import pickle
import random
import sys
from pathlib import Path

OUT, WORDS = Path(sys.argv[1]), set(sys.argv[2:])
PATH, STEPS = OUT / "checkpoint", 8
SLOW_RUNS = int(os.environ.get("SLOW_RUNS", "0"))


def masked(data, key):
    mask = random.Random(key).randbytes(len(data))
    return (int.from_bytes(data) ^ int.from_bytes(mask)).to_bytes(len(data))


def encrypted(state):
    if "plain" in WORDS:
        return pickle.dumps(state)
    key = os.urandom(16)
    header = b"ENC!" + (state["step"] * ("header" in WORDS)).to_bytes(4, "little")
    return header + key + masked(pickle.dumps(state), key)


def decrypted(data):
    return pickle.loads(data if "plain" in WORDS else masked(data[24:], data[8:24]))


def publish(data, path):
    (draft := path.with_suffix(".tmp")).write_bytes(data)
    draft.replace(path)


def save(state):
    for tries_left in (1, 0) if "retries" in WORDS else (0,):
        try:
            if "exports" in WORDS:
                publish(pickle.dumps(state["weights"][:50]), OUT / "export")
            publish(encrypted(state), PATH)
            if "step-file" in WORDS:
                publish(json.dumps({"step": state["step"]}).encode(), OUT / "step.json")
            return
        except OSError as error:
            if "skips" in WORDS:
                print("not saved:", error)
            elif not (tries_left or "swallows" in WORDS):
                raise


def is_due(step):
    """As on a timer that runs slow in the first runs, before the caches are warm."""
    return step % (2 if earlier_runs < SLOW_RUNS else 1) == 0


state = {"step": 0, "weights": [0.0] * 1500}
if PATH.exists():
    loaded = decrypted(PATH.read_bytes())
    if "step-file" in WORDS:
        loaded |= json.loads((OUT / "step.json").read_bytes())
    state = state if "ignores-it" in WORDS else loaded | {"step": 0} if "forgets-step" in WORDS else loaded
earlier_runs = 0
if SLOW_RUNS:
    with Path(os.environ["TALLY"]).open("ab") as tally:
        earlier_runs = tally.tell()
        tally.write(b".")
while state["step"] < STEPS:
    draws = random.Random(state["step"])
    state = {"step": state["step"] + 1, "weights": [0.9 * x + draws.random() for x in state["weights"]]}
    if is_due(state["step"]):
        save(state)
(OUT / "final").write_bytes(pickle.dumps(state))
