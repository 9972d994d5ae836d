"""Lightning 2.6.6 trains to the end, saves nothing and raises nothing if the folder refuses writes.

Exits with 0 if that shows.
"""

import ctypes
import os
import tempfile
from pathlib import Path

import lightning
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import LightningEnvironment


def obey_permissions():
    """Give up CAP_DAC_OVERRIDE, by which root may write anywhere."""
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    sets[0] &= ~2
    libc.capset(header, sets)


def files_saved(mode):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(mode)
        lightning.Trainer(
            accelerator="cpu",
            max_steps=2,
            limit_val_batches=0,
            callbacks=[ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1)],
            plugins=[LightningEnvironment()],
            logger=False,
            enable_progress_bar=False,
        ).fit(BoringModel())
        return len(list(Path(folder).iterdir()))


if os.geteuid() == 0:
    obey_permissions()
with tempfile.TemporaryDirectory() as tempfile.tempdir:  # each refused save leaves its draft there
    writable, read_only = files_saved(0o755), files_saved(0o555)
print(f"checkpoints in a writable folder: {writable}; in a read-only one: {read_only}, and no exception")
assert (writable, read_only) == (2, 0)
print("reproduced")
