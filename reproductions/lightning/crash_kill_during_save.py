"""Lightning 2.6.6 overwrites last.ckpt in place if the temporary folder is on another filesystem.

A kill at that moment leaves an empty file, and ckpt_path="last" fails, though whole checkpoints lie beside
it. Needs Linux, with /dev/shm as a filesystem of its own. Exits with 0 if that shows.
"""

import os
import signal
import sys
import tempfile
from pathlib import Path

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import LightningEnvironment


def fit(folder, checkpoint=None):
    lightning.Trainer(
        accelerator="cpu",
        max_steps=3,
        limit_val_batches=0,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1, save_last=True)],
        plugins=[LightningEnvironment()],
        logger=False,
        enable_progress_bar=False,
    ).fit(BoringModel(), ckpt_path=checkpoint)


def die_once_emptied(path):
    """SIGKILL just after an existing file is opened for writing."""

    def at_each_call(*_):
        if path.stat().st_size == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    def at_open(event, arguments):
        if event == "open" and arguments[0] == str(path) and path.exists():
            sys.setprofile(at_each_call)

    sys.addaudithook(at_open)


with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
    if os.fork() == 0:
        tempfile.tempdir = elsewhere  # as TMPDIR would
        die_once_emptied(Path(folder, "last.ckpt").resolve())
        fit(folder)
        os._exit(0)
    os.wait()
    print({path.name: path.stat().st_size for path in sorted(Path(folder).iterdir())})
    try:
        fit(folder, "last")
    except EOFError as error:
        print(f"the restart raised {error!r}")
    else:
        sys.exit("the restart worked")
print("reproduced")
