"""PaddleSpeech 1.5.0: resuming a copied folder deletes the original's snapshots.

Exits with 0 if that shows.
"""

import contextlib
import importlib.util
import logging
import shutil
import sys
import tempfile
from pathlib import Path

import paddle

# Skip the packages' __init__ files, which need audio libraries.
for suffix in ("", ".t2s", ".t2s.training", ".t2s.utils", ".t2s.datasets"):
    name = f"paddlespeech{suffix}"
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))

from paddlespeech.t2s.training.extensions.snapshot import Snapshot  # noqa: E402
from paddlespeech.t2s.training.trainer import Trainer  # noqa: E402
from paddlespeech.t2s.training.updaters.standard_updater import StandardUpdater  # noqa: E402


def train(steps, out):
    model = paddle.nn.Linear(1, 1)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    updater = StandardUpdater(model, optimizer, paddle.io.DataLoader([[0.0]] * 20))
    updater.update_core, updater.msg = lambda batch: None, ""
    updater.logger, updater.filehandler = logging.Logger("quiet", logging.ERROR), None
    trainer = Trainer(updater, (steps, "iteration"), out)
    trainer.extend(Snapshot(max_size=2), trigger=(2, "iteration"))
    trainer.run()


with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    train(4, "original")
    before = sorted(path.name for path in Path("original/checkpoints").iterdir())
    shutil.copytree("original", "copy")
    train(8, "copy")
    after = [path.name for path in Path("original/checkpoints").iterdir()]

print("the original held", before, "and now holds", after)
assert (len(before), after) == (3, ["records.jsonl"])
print("reproduced")
