"""Keras 3.16.0's strict deviations: `python strict.py crash.bit-flip`. Exits with 0 if that one shows."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ["KERAS_BACKEND"] = "jax"
import keras
import numpy as np

WEIGHTS = Path("backup/latest.weights.h5")


class Batches(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.read = []

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.read.append(index)
        return np.full((2, 8), index + 1.0), np.ones(2)


def build(dropout=0.0):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([8]), keras.layers.Dropout(dropout), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def fit(epochs, folder="backup", dropout=0.0, shuffle=False, save_freq="epoch", after=lambda step: None):
    """The model, and the batches that it trained on."""
    model, batches = build(dropout), Batches()
    callbacks = [
        keras.callbacks.BackupAndRestore(folder, save_freq, delete_checkpoint=False),
        keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: batches.read.clear(),
            on_train_batch_end=lambda batch, logs: after(len(batches.read)),
        ),
    ]
    model.fit(batches, epochs=epochs, shuffle=shuffle, callbacks=callbacks, verbose=0)
    return model, batches.read


def kernel(model):
    return model.get_weights()[0]


def signalled_after(step, number, **options):
    def after(done):
        if done == step:
            os.kill(os.getpid(), number)

    job = multiprocessing.get_context("fork").Process(target=lambda: fit(3, after=after, **options))
    job.start()
    job.join()
    return job.exitcode == -number


def rejected_load_changes_nothing():
    model = build()
    paths = [variable.path for variable in model.trainable_variables]
    state = dict(zip(paths, [np.full((8, 1), 7.0), np.zeros(3)], strict=True))
    with contextlib.suppress(ValueError):
        model.set_state_tree({"trainable_variables": state})
        return False
    return (kernel(model) == 7).all()


def epoch_order():
    straight = fit(2, "straight", shuffle=True)[1]
    fit(1, shuffle=True)
    return fit(2, shuffle=True)[1] == straight[:4] != straight[4:]


def data_order():
    return signalled_after(6, signal.SIGKILL, save_freq=1) and fit(2, save_freq=1)[1] == [0, 1, 2, 3]


def random_state():
    def differs(dropout):
        fit(1, f"resumed-{dropout}", dropout)
        resumed, straight = (fit(2, f"{name}-{dropout}", dropout)[0] for name in ("resumed", "straight"))
        return (kernel(resumed) != kernel(straight)).any()

    return differs(0.5) and not differs(0.0)


exact = exact_mid_epoch = random_state


def sigterm():
    return signalled_after(2, signal.SIGTERM) and not WEIGHTS.exists()


def interrupt():
    with contextlib.suppress(KeyboardInterrupt):
        fit(3, after=lambda done: done == 2 and signal.raise_signal(signal.SIGINT))
        return False
    return not WEIGHTS.exists()


def backed_up():
    model = build()
    model.optimizer.build(model.trainable_variables)
    model.load_weights(WEIGHTS)
    return model


def saves_at_end():
    fit(1, save_freq=3)
    return int(backed_up().optimizer.iterations) == 3


def keeps_last_good():
    targets = np.ones(8)
    targets[5] = np.nan
    backup = keras.callbacks.BackupAndRestore("backup", 2, delete_checkpoint=False)
    build().fit(np.ones((8, 8)), targets, batch_size=1, shuffle=False, callbacks=[backup], verbose=0)
    return np.isnan(kernel(backed_up())).all() and list(Path("backup").glob("*.h5")) == [WEIGHTS]


def log_history():
    def rows_after(epochs, folder):
        backup = keras.callbacks.BackupAndRestore(folder, delete_checkpoint=False)
        build().fit(Batches(), epochs=epochs, callbacks=[backup, keras.callbacks.CSVLogger("log")], verbose=0)
        return [int(line.split(",")[0]) for line in Path("log").read_text().split()[1:]]

    return [rows_after(2, "job"), rows_after(3, "job"), rows_after(1, "trial")] == [[0, 1], [2], [0]]


def truncated_newest():
    fit(2)
    os.truncate(WEIGHTS, 1000)
    try:
        fit(3)
    except OSError:
        return True


def bit_flip():
    saved = kernel(fit(1)[0])
    data = bytearray(WEIGHTS.read_bytes())
    data[data.index(saved.tobytes())] ^= 1
    WEIGHTS.write_bytes(data)
    return (kernel(fit(1)[0]).view("uint32") ^ saved.view("uint32")).ravel().tolist() == [1] + [0] * 7


def missing_part():
    fit(2)
    WEIGHTS.unlink()
    model, read = fit(3)
    # The last epoch alone, on new weights.
    return len(read) == int(model.optimizer.iterations) == 4


def stays_stopped():
    def last_step():
        model = build()
        callbacks = [
            keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(error=epoch)),
            keras.callbacks.EarlyStopping("error", patience=2, mode="min"),
            keras.callbacks.BackupAndRestore("backup", delete_checkpoint=False),
        ]
        model.fit(Batches(), epochs=10, callbacks=callbacks, verbose=0)
        return int(model.optimizer.iterations)

    return [last_step(), last_step()] == [12, 24]


def train():
    return fit(2)


def power_cut():
    """Nothing is synced, so a power cut may leave the finished backup empty."""
    calls = "trace=fsync,fdatasync,sync,syncfs"
    subprocess.run(
        ["strace", "-fo", "trace", "-e", calls, sys.executable, __file__, "just.train"], check=True
    )
    train()
    os.truncate(WEIGHTS, 0)
    try:
        fit(3)
    except OSError:
        return "sync" not in Path("trace").read_text()


def synced_before_delete():
    calls = "trace=fsync,fdatasync,sync,syncfs,openat"
    subprocess.run(
        ["strace", "-fo", "trace", "-e", calls, sys.executable, __file__, "just.train"], check=True
    )
    lines = Path("trace").read_text().splitlines()
    emptied = [line for line in lines if WEIGHTS.name in line and "O_TRUNC" in line]
    return len(emptied) == 2 and not [line for line in lines if "sync(" in line or "syncfs(" in line]


reproduce = globals()[sys.argv[1].partition(".")[2].replace("-", "_")]
with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
    shown = reproduce()
print("reproduced" if shown else "not reproduced")
sys.exit(0 if shown else 1)
