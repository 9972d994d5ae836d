"""Under the start method forkserver, the default from Python 3.14, DataLoader's workers outlive a SIGKILL.

A worker exits when its parent changes. Its parent is the fork server, which lives as long as the worker does.
"""

import os
import signal
import subprocess
import sys

import psutil

# A worker checks its parent every 5 s.
GRACE_SECONDS = 15


class Pids:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return os.getpid()


def train():
    from lightning import Fabric
    from torch.utils.data import DataLoader

    loader = DataLoader(Pids(), num_workers=2, multiprocessing_context="forkserver")
    batches = iter(Fabric(accelerator="cpu", devices=1).setup_dataloaders(loader))
    print(int(next(batches)), int(next(batches)), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def main():
    with subprocess.Popen([sys.executable, __file__, "train"], stdout=subprocess.PIPE) as job:
        workers = [psutil.Process(int(pid)) for pid in job.stdout.readline().split()]
    _, left = psutil.wait_procs(workers, GRACE_SECONDS)
    alive = [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE]
    for worker in alive:
        worker.kill()
    print(f"{len(alive)} of {len(workers)} workers were alive {GRACE_SECONDS} s after the kill")
    print("reproduced" if alive else "not reproduced")
    sys.exit(not alive)


if __name__ == "__main__":
    train() if sys.argv[1:] else main()
