"""BackupAndRestore writes over its only snapshot, so a kill or a full disk during a save loses the job.

Run it with `kill` or `full-disk`. Needs keras 3.16.0, jax and Linux. Exits with 0 if that shows.
"""

import multiprocessing
import os
import resource
import signal
import sys
import tempfile

os.environ["KERAS_BACKEND"] = "jax"
import keras
import numpy as np


def fit(folder, fault=None):
    def limit_file_size(epoch, logs):
        if fault and epoch == 1:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "kill" else signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    callbacks = [
        keras.callbacks.LambdaCallback(on_epoch_end=limit_file_size),
        keras.callbacks.BackupAndRestore(folder),
    ]
    model.fit(np.ones((4, 2)), np.ones(4), epochs=3, callbacks=callbacks, verbose=0)


if sys.argv[1:] not in (["kill"], ["full-disk"]):
    sys.exit(__doc__)
with tempfile.TemporaryDirectory() as scratch:
    job = multiprocessing.get_context("fork").Process(target=fit, args=(f"{scratch}/backup", sys.argv[1]))
    job.start()
    job.join()
    print(f"the second save ended the job with {job.exitcode}")
    try:
        fit(f"{scratch}/backup")
        shown = False
    except OSError as error:
        print(f"the restart raised {error!r}")
        shown = True
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
