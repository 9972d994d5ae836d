"""PaddleSpeech 1.5.0: an extension that is due at the first step after a restart is skipped.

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


def train(steps, out, on_step):
    model = paddle.nn.Linear(1, 1)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    updater = StandardUpdater(model, optimizer, paddle.io.DataLoader([[0.0]] * 20))
    updater.update_core, updater.msg = lambda batch: None, ""
    updater.logger, updater.filehandler = logging.Logger("quiet", logging.ERROR), None
    trainer = Trainer(updater, (steps, "iteration"), out)
    trainer.extend(Snapshot(max_size=2), trigger=(2, "iteration"))
    trainer.extend(lambda _: on_step(updater.state.iteration), trigger=(3, "iteration"))
    trainer.run()


straight, resumed = [], []
with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    train(6, "straight", straight.append)
    train(2, "resumed", resumed.append)
    train(6, "resumed", resumed.append)

print("it fired at", straight, "and, with a restart after step 2, at", resumed)
assert (straight, resumed) == ([3, 6], [6])
print("reproduced")
