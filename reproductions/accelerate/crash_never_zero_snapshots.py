"""Accelerate 1.16.0: with total_limit=1, a kill during a save leaves no file. Exits with 0 if it does."""

import os
import signal
import tempfile
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

with tempfile.TemporaryDirectory() as folder:
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=1)
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(2, 2))
    accelerator.save_state()
    assert list(Path(folder).glob("checkpoints/*/*"))
    if os.fork() == 0:
        accelerator.register_save_state_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        accelerator.save_state()
        os._exit(1)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
    left = list(Path(folder).glob("checkpoints/*/*"))

print("files after a kill in the second save:", left)
assert not left
print("reproduced")
