"""Ignite 0.5.5: with n_saved=1, a kill during a save leaves no checkpoint. Exits with 0 if it does."""

import os
import signal
import tempfile
from pathlib import Path

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint


def preempt(*_):
    os.kill(os.getpid(), signal.SIGKILL)


with tempfile.TemporaryDirectory() as folder:
    if os.fork() == 0:
        engine = Engine(lambda engine, batch: None)
        engine.add_event_handler(
            Events.ITERATION_COMPLETED, Checkpoint({"trainer": engine}, folder, n_saved=1)
        )
        engine.run(range(1))
        print("after the first save:", [path.name for path in Path(folder).iterdir()], flush=True)
        os.replace = preempt  # the second file is written, and about to get its name
        engine.run(range(1), max_epochs=2)
        os._exit(1)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
    print("after a kill in the second:", [path.name for path in Path(folder).iterdir()])
    assert not list(Path(folder).glob("*.pt"))
print("reproduced")
