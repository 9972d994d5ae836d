"""Ignite 0.5.5, with include_self=True: after a kill during a save, each restart dies at its first save.

Exits with 0 if it does.
"""

import os
import signal
import tempfile
from pathlib import Path

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver


def train(folder, steps):
    engine = Engine(lambda engine, batch: None)
    checkpoint = Checkpoint(
        {"trainer": engine}, DiskSaver(folder, require_empty=False), n_saved=2, include_self=True
    )
    engine.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
    if saved := sorted(Path(folder).glob("*.pt")):
        Checkpoint.load_objects({"trainer": engine}, saved[-1])
        Checkpoint.load_objects({"checkpointer": checkpoint}, saved[-1])
    engine.run(range(9), max_iters=steps)


with tempfile.TemporaryDirectory() as folder:
    train(folder, 2)
    if os.fork() == 0:
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)  # as the third file is about to be named
        train(folder, 3)
        os._exit(1)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
    for restart in (1, 2):
        try:
            train(folder, 4)
        except FileNotFoundError as error:
            print(f"restart {restart}: {error}")
        else:
            raise SystemExit("not reproduced")
print("reproduced")
