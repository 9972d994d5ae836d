"""A job killed in a save never restarts: resume_from_checkpoint=True picks the half-written folder."""

import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch
from transformers import Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


def train(folder, resume):
    arguments = TrainingArguments(folder, max_steps=6, save_steps=2, use_cpu=True, report_to="none")
    trainer = Trainer(Model(2, 1), arguments, train_dataset=[{"x": torch.ones(2)}] * 64)

    def kill_in_the_second_save(*_):
        if trainer.state.global_step == 4 and not resume:
            os.kill(os.getpid(), signal.SIGKILL)

    trainer.model.register_state_dict_pre_hook(kill_in_the_second_save)
    trainer.train(resume_from_checkpoint=resume)


with tempfile.TemporaryDirectory() as folder:
    job = multiprocessing.get_context("fork").Process(target=train, args=(folder, False))
    job.start()
    job.join()
    print("the kill left", sorted(path.name for path in Path(folder).iterdir()))
    assert job.exitcode == -signal.SIGKILL
    assert Path(folder, "checkpoint-2/trainer_state.json").exists()
    try:
        train(folder, resume=True)
    except ValueError as error:
        print(f"the restart raised {error!r}\nreproduced")
    else:
        sys.exit("not reproduced")
