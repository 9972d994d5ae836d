"""A job that meets SIGTERM in the ways that its words name: preempted_job.py OUT WORD..."""

import pickle
import random
import signal
import sys
import time
from pathlib import Path

OUT, WORDS = Path(sys.argv[1]), set(sys.argv[2:])
PATH = OUT / "checkpoint"
state = {"step": 0, "weights": [0.0] * 200}
asked = []


def save():
    draft = PATH if "in-place" in WORDS else OUT / "draft"
    draft.write_bytes(pickle.dumps(state))
    draft.replace(PATH)


def on_sigterm(*_):
    asked.append(True)
    if "saves-in-handler" in WORDS:
        save()
    if WORDS & {"saves-in-handler", "exits-in-handler"}:
        sys.exit(143)


def evaluate():
    for batch in range(20):
        if asked and "deaf" not in WORDS:
            return
        if "chatty" in WORDS:
            print("batch", batch)
        time.sleep(0.075)


def install():
    if "no-handler" not in WORDS:
        signal.signal(signal.SIGTERM, signal.SIG_IGN if "ignores" in WORDS else on_sigterm)


if "installs-first" in WORDS:
    install()
if PATH.exists():
    state = pickle.loads(PATH.read_bytes())
    if "inexact" in WORDS:
        state["weights"][0] += 1
install()
while state["step"] < 12:
    state["step"] += 1
    draws = random.Random(state["step"])
    time.sleep(0.03 * ("slow-steps" in WORDS))
    state["weights"] = [0.9 * each + draws.random() for each in state["weights"]]
    if state["step"] == 8 and "evaluates" in WORDS:
        evaluate()
    stops = bool(asked) and "never-checks" not in WORDS
    if stops and "saves-less" in WORDS:
        state["weights"][0] = 0.0
    if state["step"] % 3 == 0 or (stops and "no-last-save" not in WORDS):
        save()
    if stops:
        time.sleep(600 * ("hangs" in WORDS))
        sys.exit(143)
(OUT / "final").write_bytes(pickle.dumps(state["weights"]))
