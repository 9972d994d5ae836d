"""pytorch-pfn-extras 0.9.0: rotation deletes a user's backup of a snapshot. Exits with 0 if it does."""

import shutil
import tempfile
from pathlib import Path

import torch
from pytorch_pfn_extras.training import ExtensionsManager, extensions

with tempfile.TemporaryDirectory() as folder:
    manager = ExtensionsManager(torch.nn.Linear(1, 1), {}, 5, iters_per_epoch=1, out_dir=folder)
    manager.extend(extensions.snapshot(n_retains=2))
    backup = Path(folder, "snapshot_iter_1.bak")
    while not manager.stop_trigger:
        with manager.run_iteration():
            if manager.iteration == 1:
                shutil.copy2(Path(folder, "snapshot_iter_1"), backup)
    print("files left:", sorted(path.name for path in Path(folder).iterdir()))
    assert not backup.exists()
print("reproduced")
