"""BackupAndRestore(save_freq=N) starts the epoch again on mid-epoch weights, so a job trains too long.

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
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("adam", "mse")

    def interrupt(batch, logs):
        if int(model.optimizer.iterations) == stop_at:
            raise InterruptedError

    backup = keras.callbacks.BackupAndRestore(folder, save_freq=1)
    callbacks = [backup, keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)]
    model.fit(np.ones((4, 2)), np.ones(4), batch_size=1, epochs=3, callbacks=callbacks, verbose=0)
    return int(model.optimizer.iterations)


with tempfile.TemporaryDirectory() as scratch:
    with contextlib.suppress(InterruptedError):
        fit(f"{scratch}/backup", stop_at=6)
    updates = fit(f"{scratch}/backup")
print(f"3 epochs of 4 batches took {updates} updates")
shown = updates == 14
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
