"""PaddleSpeech 1.5.0: an extension that is due at every step misses the first.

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

from paddlespeech.t2s.training.trainer import Trainer  # noqa: E402
from paddlespeech.t2s.training.updaters.standard_updater import StandardUpdater  # noqa: E402


def train(steps, on_step):
    model = paddle.nn.Linear(1, 1)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    updater = StandardUpdater(model, optimizer, paddle.io.DataLoader([[0.0]] * 20))
    updater.update_core, updater.msg = lambda batch: None, ""
    updater.logger, updater.filehandler = logging.Logger("quiet", logging.ERROR), None
    trainer = Trainer(updater, (steps, "iteration"), "run")
    trainer.extend(lambda _: on_step(updater.state.iteration), trigger=(1, "iteration"))
    trainer.run()


fired = []
with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    train(3, fired.append)

print("in 3 steps, it fired at", fired)
assert fired == [2, 3]
print("reproduced")
