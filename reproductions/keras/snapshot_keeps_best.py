"""ModelCheckpoint(save_best_only=True) fails with a save_freq in batches, and forgets its best at a restart.

Needs keras 3.16.0 and jax. Exits with 0 if that shows.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"
import keras
import numpy as np


def fit(folder, scores):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    best = Path(folder, "best.weights.h5")
    callbacks = [
        keras.callbacks.BackupAndRestore(f"{folder}/backup", delete_checkpoint=False),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=scores[epoch])),
        keras.callbacks.ModelCheckpoint(
            best, "score", mode="min", save_best_only=True, save_weights_only=True
        ),
    ]
    model.fit(np.ones((4, 2)), np.ones(4), epochs=len(scores), callbacks=callbacks, verbose=0)
    model.load_weights(best)
    return int(model.optimizer.iterations)


def fails_in_batches(folder):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    best = keras.callbacks.ModelCheckpoint(f"{folder}/best.keras", "loss", save_best_only=True, save_freq=1)
    try:
        model.fit(np.ones((4, 2)), np.ones(4), batch_size=1, callbacks=[best], verbose=0)
    except TypeError as error:
        print(f"the second save of the first epoch raised {error!r}")
        return True
    return False


with tempfile.TemporaryDirectory() as scratch:
    raised = fails_in_batches(scratch)
    before, after = fit(scratch, [1.0, 2.0]), fit(scratch, [1.0, 2.0, 3.0])
print(f"the best file is from epoch {before}; after a restart into a worse score, from epoch {after}")
shown = raised and (before, after) == (1, 3)
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
