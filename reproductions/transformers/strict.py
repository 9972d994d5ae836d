"""Deviations of level `strict`: `python strict.py crash.bit-flip ...`. It exits with 0 if all show."""

import contextlib
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import EarlyStoppingCallback, PrinterCallback, Trainer, TrainingArguments


class Model(torch.nn.Linear):
    def __init__(self, on_step):
        torch.manual_seed(0)
        super().__init__(8, 8)
        self.on_step = on_step

    def forward(self, x):
        self.on_step()
        return {"loss": torch.nn.functional.dropout(super().forward(x), 0.5).square().mean()}


class Rows(torch.utils.data.Dataset):
    """Four batches to an epoch."""

    def __init__(self, augment):
        self.augment = augment

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return {"x": torch.full((8,), random.random() if self.augment else index / 32)}


def train(steps, resume=False, folder="run", augment=False, on_step=lambda done: None, **options):
    """The final weights."""
    options = {"save_steps": 2, "lr_scheduler_type": "constant", "learning_rate": 0.01, **options}
    arguments = TrainingArguments(
        folder, max_steps=steps, use_cpu=True, report_to="none", disable_tqdm=True, **options
    )
    model = Model(lambda: on_step(trainer.state.global_step))
    trainer = Trainer(model, arguments, train_dataset=Rows(augment))
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=resume)
    return model.weight.tolist()


def left():
    return sorted(path.name for path in Path("run").iterdir())


def differs_in_silence(damage):
    train(4)
    due = train(6, resume=True, save_strategy="no")
    damage(Path("run/checkpoint-4"))
    logged = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = logged.append
    logging.getLogger("transformers").addHandler(handler)
    with warnings.catch_warnings(record=True) as warned:
        found = train(6, resume=True, save_strategy="no")
    return found != due and not logged and not warned


def ignores_mtime():
    train(6, save_total_limit=3)
    for step in (2, 4, 6):
        os.utime(f"run/checkpoint-{step}", (1e9 - 60 * step,) * 2)
    train(8, resume=True, save_total_limit=3)
    return left() == ["checkpoint-2", "checkpoint-4", "checkpoint-8"]


def resumes_exactly(stop, augment):
    straight = train(8, folder=f"run-{stop}-{augment}", augment=augment)
    return straight == train(8, f"run-{stop}-{augment}/checkpoint-{stop}", "other", augment)


def random_state():
    """Only a dataset that draws, stopped inside an epoch, goes wrong."""
    return resumes_exactly(6, False) and resumes_exactly(4, True) and not resumes_exactly(6, True)


exact = random_state


def sigterm():
    """The 3 seconds that the Trainer waits after the signal end in a forward pass, as they mostly will."""

    def signal_and_wait(done):
        if done == 5:
            os.kill(os.getpid(), signal.SIGTERM)
            for thread in threading.enumerate():
                if isinstance(thread, threading.Timer):
                    thread.join()

    straight = train(8, folder="straight", save_steps=5)
    train(8, on_step=signal_and_wait, save_steps=100, enable_jit_checkpoint=True)
    assert left() == ["checkpoint-5"]
    return train(8, "straight/checkpoint-5", "other") == straight != train(8, resume=True)


def interrupt():
    with contextlib.suppress(KeyboardInterrupt):
        train(8, on_step=lambda done: done == 3 and signal.raise_signal(signal.SIGINT))
    return left() == ["checkpoint-2"]


def keeps_last_good():
    train(2, save_total_limit=2)
    with mock.patch.object(Rows, "__getitem__", lambda *_: {"x": torch.full((8,), torch.nan)}):
        train(6, resume=True, save_total_limit=2)
    weights = [load_file(f"run/{name}/model.safetensors")["weight"] for name in left()]
    return [bool(each.isnan().any()) for each in weights] == [True] * 2


def power_cut():
    """Python makes no sync, so a power cut may leave the finished save empty."""
    with mock.patch.multiple(os, fsync=mock.DEFAULT, fdatasync=mock.DEFAULT, sync=mock.DEFAULT) as syncs:
        train(2)
    os.truncate("run/checkpoint-2/model.safetensors", 0)
    try:
        train(4, resume=True)
    except SafetensorError:
        return not any(sync.called for sync in syncs.values())
    return False


def synced_before_delete():
    """Shows only that Python syncs nothing. `strace -f -e fsync,fdatasync` on this script shows the rest."""
    synced = []
    os.fsync = os.fdatasync = synced.append
    train(4, save_total_limit=1)
    return left() == ["checkpoint-4"] and not synced


def second_writer():
    def start_another_job(done):
        if done == 3:
            train(10, resume=True, augment=True)

    train(4, on_step=start_another_job)
    steps = []
    train(12, resume=True, on_step=steps.append)
    return steps[0] == 10


def truncated_newest():
    train(4)
    os.truncate("run/checkpoint-4/model.safetensors", 200)
    try:
        train(6, resume=True)
    except SafetensorError:
        return True
    return False


def bit_flip():
    def flip(checkpoint):
        path = checkpoint / "model.safetensors"
        data = bytearray(path.read_bytes())
        data[data.index(load_file(path)["weight"].numpy().tobytes()) + 2] ^= 1
        path.write_bytes(data)

    return differs_in_silence(flip)


def missing_part():
    def matters(name):
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            return differs_in_silence(lambda checkpoint: (checkpoint / name).unlink())

    return all(map(matters, ("optimizer.pt", "scheduler.pt", "rng_state.pth")))


def stays_stopped():
    class Constant(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": 0 * super().forward(x).sum()}

    def last_step(folder, resume, **options):
        options |= {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
        options |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
        rows = [{"x": torch.ones(2), "labels": 0}] * 32
        trainer = Trainer(
            Constant(2, 1),
            TrainingArguments(folder, max_steps=40, **options),
            train_dataset=rows,
            eval_dataset=rows[:1],
            callbacks=[EarlyStoppingCallback(2)],
        )
        trainer.remove_callback(PrinterCallback)
        return trainer.train(resume_from_checkpoint=resume).global_step

    by_default = [last_step("default", resume) for resume in (False, True)]
    restored = [
        last_step("run", resume, restore_callback_states_from_checkpoint=True) for resume in (False, True)
    ]
    return (by_default, restored) == ([12, 20], [12, 16])


def shows(clause):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shown = globals()[clause.partition(".")[2].replace("-", "_")]()
    print(f"{clause}: {'reproduced' if shown else 'not reproduced'}")
    return shown


if __name__ == "__main__":
    shown = [shows(clause) for clause in sys.argv[1:]]
    sys.exit(not all(shown) if shown else __doc__)
