"""Ignite 0.5.5: a finished job that is started again trains all its steps again. Exits with 0 if it does."""

import tempfile

from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint

with tempfile.TemporaryDirectory() as folder:
    first = Engine(lambda engine, batch: None)
    checkpoint = Checkpoint({"trainer": first}, folder)
    first.add_event_handler(Events.ITERATION_COMPLETED, checkpoint)
    first.run(range(4), max_iters=4)

    steps = []
    second = Engine(lambda engine, batch: steps.append(engine.state.iteration))
    Checkpoint.load_objects({"trainer": second}, checkpoint.last_checkpoint)
    second.run(range(4), max_iters=4)

print("steps of the second start:", steps)
assert steps == [1, 2, 3, 4]
print("reproduced")
