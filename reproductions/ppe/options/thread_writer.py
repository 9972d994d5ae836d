"""pytorch-pfn-extras 0.9.0: ThreadWriter saves a later step's weights. Exits with 0 if it does."""

import tempfile
import threading

import torch
from pytorch_pfn_extras.training import ExtensionsManager, extensions
from pytorch_pfn_extras.writing import ThreadWriter

disk_is_ready = threading.Event()


def slow_save(state, file):
    disk_is_ready.wait()
    torch.save(state, file)


with tempfile.TemporaryDirectory() as folder:
    model = torch.nn.Linear(1, 1)
    manager = ExtensionsManager(model, {}, 3, iters_per_epoch=1, out_dir=folder)
    manager.extend(
        extensions.snapshot(writer=ThreadWriter(slow_save, out_dir=folder)), trigger=(2, "iteration")
    )
    for step in (1, 2, 3):
        with manager.run_iteration():
            torch.nn.init.constant_(model.weight, step)
            if step == 3:
                disk_is_ready.set()
    saved = torch.load(f"{folder}/snapshot_iter_2")["models"]["main"]["weight"].item()

print("the snapshot of step 2 has the weight of step", saved)
assert saved == 3
print("reproduced")
