"""Accelerate 1.16.0: after a kill during a save, load_state() raises, though an older checkpoint is whole.

Exits with 0 if it does.
"""

import os
import signal
import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

with tempfile.TemporaryDirectory() as folder:
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=3)
    accelerator = Accelerator(cpu=True, project_config=project)
    accelerator.prepare(torch.nn.Linear(2, 2))
    accelerator.save_state()
    if os.fork() == 0:
        accelerator.register_save_state_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        accelerator.save_state()
        os._exit(1)
    assert os.WTERMSIG(os.wait()[1]) == signal.SIGKILL
    accelerator.load_state(f"{folder}/checkpoints/checkpoint_0")
    try:
        accelerator.load_state()
    except FileNotFoundError as error:
        print(error)
    else:
        raise SystemExit("not reproduced")
print("reproduced")
