"""PaddleSpeech 1.5.0: after a failure just past a save, the restart deletes one snapshot twice and raises.

Exits with 0 if that shows.
"""

import contextlib
import importlib.util
import logging
import sys
import tempfile

import paddle

# Skip the packages' __init__ files, which need audio libraries.
for suffix in ("", ".t2s", ".t2s.training", ".t2s.utils", ".t2s.datasets"):
    name = f"paddlespeech{suffix}"
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))

from paddlespeech.t2s.training.extensions.snapshot import Snapshot  # noqa: E402
from paddlespeech.t2s.training.trainer import Trainer  # noqa: E402
from paddlespeech.t2s.training.updaters.standard_updater import StandardUpdater  # noqa: E402


def train(steps, fail_after=None):
    def step(batch):
        if updater.state.iteration == fail_after:
            raise RuntimeError("a bad batch")

    model = paddle.nn.Linear(1, 1)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    updater = StandardUpdater(model, optimizer, paddle.io.DataLoader([[0.0]] * 20))
    updater.update_core, updater.msg = step, ""
    updater.logger, updater.filehandler = logging.Logger("quiet", logging.ERROR), None
    trainer = Trainer(updater, (steps, "iteration"), "run")
    trainer.extend(Snapshot(max_size=2, snapshot_on_error=True), trigger=(2, "iteration"))
    trainer.run()


with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    with contextlib.suppress(RuntimeError):
        train(12, fail_after=4)
    try:
        train(12)
    except FileNotFoundError as error:
        print(f"the restart raised {error!r}")
    else:
        sys.exit("the restart worked")
print("reproduced")
