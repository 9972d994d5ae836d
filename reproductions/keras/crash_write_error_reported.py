"""If one write of save_weights fails with ENOSPC, the call can return as usual and leave wrong weights.

h5py meets the error as it frees a dataset, and only prints it. strace fails each write in turn.
Needs keras 3.16.0, jax and strace. Exits with 0 if that shows.
"""

import ctypes
import os
import subprocess
import tempfile

os.environ["KERAS_BACKEND"] = "jax"
import keras


def save_with_a_failed_write(model, path, number):
    rule = f"inject=pwrite64:error=ENOSPC:when={number}"
    command = ["strace", "-o", os.devnull, "-e", rule, "-P", path, "-p", str(os.getpid())]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as tracer:
        assert b"attached" in tracer.stderr.readline()
        try:
            model.save_weights(path)
        finally:
            tracer.terminate()


ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(os.getpid()), 0, 0, 0)  # lets our own child trace us
model, other = (keras.Sequential([keras.Input([2]), keras.layers.Dense(2)]) for _ in range(2))
shown = False
with tempfile.TemporaryDirectory() as scratch:
    for number in range(1, 6):
        path = os.path.realpath(f"{scratch}/{number}.weights.h5")
        try:
            save_with_a_failed_write(model, path, number)
        except (OSError, RuntimeError):
            continue
        other.load_weights(path)
        if shown := (other.get_weights()[0] != model.get_weights()[0]).any():
            print(
                f"write {number} failed and the save returned; the kernel loads as {other.get_weights()[0]}"
            )
            break
print("reproduced" if shown else "not reproduced", flush=True)
os._exit(0 if shown else 1)  # HDF5's exit handler segfaults on the dataset that failed to close
