"""Ignite 0.5.5: with n_saved=1, a save that fails leaves no checkpoint. Exits with 0 if it does."""

import contextlib
import resource
import tempfile
from pathlib import Path

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

with tempfile.TemporaryDirectory() as folder:
    engine = Engine(lambda engine, batch: None)
    engine.add_event_handler(Events.ITERATION_COMPLETED, Checkpoint({"trainer": engine}, folder, n_saved=1))
    engine.run(range(1))
    before = [path.name for path in Path(folder).glob("*.pt")]

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # a full disk
    with contextlib.suppress(OSError, RuntimeError):
        engine.run(range(1), max_epochs=2)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    after = [path.name for path in Path(folder).glob("*.pt")]

print(f"before the failed save: {before}; after it: {after}")
assert before and not after
print("reproduced")
