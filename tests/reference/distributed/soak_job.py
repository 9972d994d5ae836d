"""One start of the job that test_soak.py kills: soak_job.py OUT STEPS OPTIONS. With 0 steps it has no end."""

import json
import os
import sys
import warnings
from pathlib import Path

import xxhash

from reference.distributed.jobs import RANK, bits, make_trainer


def note(name, value):
    """In a file, since the launcher of a killed job drops output."""
    with Path(f"{name}.{RANK}").open("a") as file:
        print(value, file=file)


def train(out, steps, background=False, saves_twice=False):
    warnings.simplefilter("error", UserWarning)  # no kill may leave a snapshot that is damaged
    trainer = make_trainer(out, 1, background=background, max_size=1)
    state, began = trainer.updater.state, []

    def stops(_):
        if not began:
            began.append(state.iteration)
            note("began", state.iteration)
        elif not background:
            note("saved", state.iteration)
        return state.iteration == steps > 0

    trainer.stop_trigger = stops
    if saves_twice:
        trainer.extend(lambda _: None, priority=-200)
    note("pid", os.getpid())
    trainer.run()
    note("bits", xxhash.xxh3_64_hexdigest(b"".join(bits(trainer.updater.model))))


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]), **json.loads(sys.argv[3]))
