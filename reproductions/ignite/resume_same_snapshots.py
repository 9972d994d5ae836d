"""Ignite 0.5.5: a restarted job ends with more checkpoints than an uninterrupted one.

Exits with 0 if that shows.
"""

import tempfile
from pathlib import Path

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver


def files_after(*limits):
    with tempfile.TemporaryDirectory() as folder:
        for done, steps in zip((0, *limits), limits, strict=False):
            engine = Engine(lambda engine, batch: None)
            checkpoint = Checkpoint({"trainer": engine}, DiskSaver(folder, require_empty=False), n_saved=2)
            engine.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
            if done:
                Checkpoint.load_objects({"trainer": engine}, Path(folder, f"trainer_{done}.pt"))
            engine.run(range(9), max_iters=steps)
        return sorted(path.stem for path in Path(folder).iterdir())


straight, restarted = files_after(6), files_after(3, 6)
print(f"with n_saved=2: {straight} uninterrupted, {restarted} after a restart at step 3")
assert restarted == ["trainer_2", "trainer_3", *straight]
print("reproduced")
