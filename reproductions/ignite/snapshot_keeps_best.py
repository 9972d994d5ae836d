"""Ignite 0.5.5: after a restart the best file stays, but so do the earlier start's regular ones.

Exits with 0 if that shows.
"""

import tempfile
from pathlib import Path

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver

with tempfile.TemporaryDirectory() as folder:
    for done, steps in [(0, 3), (3, 6)]:
        engine, saver = Engine(lambda engine, batch: None), DiskSaver(folder, require_empty=False)
        best = Checkpoint({"trainer": engine}, saver, "best", lambda engine: -engine.state.iteration)
        objects = {"trainer": engine, "best": best}
        for checkpoint in (best, Checkpoint(objects, saver, n_saved=1)):
            engine.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
        if done:
            Checkpoint.load_objects(objects, Path(folder, f"checkpoint_{done}.pt"))
        engine.run(range(9), max_iters=steps)
    left = sorted(path.stem for path in Path(folder).iterdir())

print("with n_saved=1, and the best:", left)
assert left == ["best_trainer_-1", "checkpoint_3", "checkpoint_6"]
print("reproduced")
