"""BackupAndRestore does not save EarlyStopping's best score or its count, so a restart trains longer.

Needs keras 3.16.0 and jax. Exits with 0 if that shows.
"""

import contextlib
import os
import sys
import tempfile

os.environ["KERAS_BACKEND"] = "jax"
import keras
import numpy as np


def fit(folder, stop_at=None):
    """An epoch is 4 updates, and the second has the best score. Returns the last update."""
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("adam", "mse")

    def interrupt(epoch, logs):
        if epoch == stop_at:
            raise InterruptedError

    callbacks = [
        keras.callbacks.LambdaCallback(
            on_epoch_begin=interrupt, on_epoch_end=lambda epoch, logs: logs.update(error=abs(epoch - 1))
        ),
        keras.callbacks.EarlyStopping("error", patience=3, mode="min"),
        keras.callbacks.BackupAndRestore(folder),
    ]
    with contextlib.suppress(InterruptedError):
        model.fit(np.ones((4, 2)), np.ones(4), batch_size=1, epochs=10, callbacks=callbacks, verbose=0)
    return int(model.optimizer.iterations)


with tempfile.TemporaryDirectory() as scratch:
    uninterrupted = fit(f"{scratch}/uninterrupted")
    fit(f"{scratch}/restarted", stop_at=3)
    restarted = fit(f"{scratch}/restarted")
print(f"the job stops after {uninterrupted} updates, and after {restarted} if it is restarted after 12")
shown = (uninterrupted, restarted) == (20, 28)
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
