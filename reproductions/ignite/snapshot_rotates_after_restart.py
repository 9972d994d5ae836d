"""Ignite 0.5.5: a restart never rotates the earlier start's files. Exits with 0 if that shows."""

import tempfile
from pathlib import Path

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver

with tempfile.TemporaryDirectory() as folder:
    for done, steps in [(0, 2), (2, 6)]:
        engine = Engine(lambda engine, batch: None)
        checkpoint = Checkpoint({"trainer": engine}, DiskSaver(folder, require_empty=False), n_saved=2)
        engine.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
        if done:
            Checkpoint.load_objects({"trainer": engine}, Path(folder, f"trainer_{done}.pt"))
        engine.run(range(9), max_iters=steps)
    left = sorted(path.stem for path in Path(folder).iterdir())

print("with n_saved=2:", left)
assert left == ["trainer_1", "trainer_2", "trainer_5", "trainer_6"]
print("reproduced")
