"""A correct job that saves in a thread. After its first two runs the thread lags, as on a busy machine."""

import json
import sys
import threading
from pathlib import Path

out = Path(sys.argv[1])
with Path("runs").open("a") as runs:
    lags = runs.tell() >= 2
    runs.write(".")


def save(state, may_start):
    may_start.wait()
    (out / "temporary").write_text(json.dumps(state))
    (out / "temporary").replace(out / "checkpoint")


def finish(saver, may_start):
    may_start.set()
    saver.join()


checkpoint, pending = out / "checkpoint", None
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0, "weight": 1.0}
while state["step"] < 5:
    state = {"step": state["step"] + 1, "weight": state["weight"] * 0.9}
    with (out / "train.log").open("a") as log:
        print("step", state["step"], file=log)
    if pending:
        finish(*pending)
    may_start = threading.Event()
    pending = threading.Thread(target=save, args=(state, may_start)), may_start
    pending[0].start()
    if not lags:
        finish(*pending)
if pending:
    finish(*pending)
(out / "final").write_text(json.dumps(state))
