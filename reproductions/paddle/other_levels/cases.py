"""Runs one reproduction, named after its clause: `python loader.py loader.no-short-epoch`.

It exits with 0 if the defect shows. These scripts import Paddle, and nothing of trainconform.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path


def hangs(action, seconds=5):
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(seconds)
    return thread.is_alive()


def error_of(action):
    try:
        action()
    except BaseException as error:
        print(f"raised {error!r}")
        return error
    return None


def in_fork(action):
    """The signal that ended it, or None."""
    if (pid := os.fork()) == 0:
        try:
            action()
        finally:
            os._exit(0)
    status = os.waitpid(pid, 0)[1]
    return os.WTERMSIG(status) if os.WIFSIGNALED(status) else None


def main(functions):
    reproduce = functions[sys.argv[1].partition(".")[2].replace("-", "_")]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        shown = reproduce()
    print("reproduced" if shown else "not reproduced", flush=True)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Several defects leave workers, or a thread, that would hold up a normal exit.
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()
        for block in Path("/dev/shm").glob(f"paddle_{worker.pid}_*"):
            block.unlink()
    os._exit(0 if shown else 1)
