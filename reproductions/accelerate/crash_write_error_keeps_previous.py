"""Accelerate 1.16.0: with total_limit=1, a save that fails leaves no state. Exits with 0 if it does."""

import contextlib
import resource
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from safetensors import SafetensorError

with tempfile.TemporaryDirectory() as folder:
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(2, 2))
    accelerator.save_state()
    accelerator.load_state()

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # a full disk
    with contextlib.suppress(SafetensorError):
        accelerator.save_state()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    try:
        accelerator.load_state()
    except (FileNotFoundError, SafetensorError) as error:
        print(error)
    else:
        raise SystemExit("not reproduced")
print("reproduced")
