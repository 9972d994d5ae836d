"""Accelerate 1.16.0: rotation deletes a folder of the user's. Exits with 0 if it does."""

import shutil
import tempfile
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

with tempfile.TemporaryDirectory() as folder:
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(2, 2))
    accelerator.save_state()
    backup = shutil.copytree(Path(folder, "checkpoints/checkpoint_0"), Path(folder, "checkpoints/keep-me-0"))
    accelerator.save_state()
    accelerator.save_state()
    print("left:", sorted(path.name for path in backup.parent.iterdir()))
    assert not backup.exists()
print("reproduced")
