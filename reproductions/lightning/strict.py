"""Lightning 2.6.6's deviations from strict clauses: `python strict.py crash.bit-flip resume.exact ...`.

Exits with 0 if all that are named show.
"""

import contextlib
import csv
import os
import random
import resource
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, DistributedSampler

SAMPLES = torch.arange(8.0).view(8, 1)


class Model(lightning.LightningModule):
    def __init__(self, at_step):
        super().__init__()
        self.layer, self.at_step = torch.nn.Linear(1, 8), at_step
        self.samples, self.draws = [], []

    def training_step(self, batch, _index):
        self.at_step(self.global_step)
        self.log("global_step", float(self.global_step))
        self.samples.append(float(batch))
        self.draws.append(random.random())
        return torch.nn.functional.dropout(self.layer(batch)).square().sum()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(steps, folder="run", keep=3, at_step=lambda _: None, samples=SAMPLES, logger=False, **loading):
    """Goes on from the folder, if there is one. It saves every 2 steps."""
    lightning.seed_everything(0)
    model = Model(at_step)
    newest = {"monitor": "global_step", "mode": "max", "save_top_k": keep}
    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=2, save_last=True, **newest)
    lightning.Trainer(
        accelerator="cpu",
        max_steps=steps,
        callbacks=[saver],
        plugins=[LightningEnvironment()],
        logger=logger,
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader(samples, **loading), ckpt_path="last")
    return model


def steps_in(folder):
    return sorted(int(path.stem.removeprefix("step=")) for path in Path(folder).glob("step=*"))


def limit_lowered():
    fit(10, keep=5)
    fit(16, keep=2)
    return steps_in("run") == [2, 4, 6, 8, 10, 12, 14, 16]


def moved_folder():
    fit(6)
    Path("run").rename("moved")
    fit(12, "moved")
    return steps_in("moved") == [2, 4, 6, 8, 10, 12]


def epoch_order():
    straight = fit(16, "straight", shuffle=True).samples
    fit(8, shuffle=True)
    return fit(16, shuffle=True).samples == straight[:8] != straight[8:]


def data_order():
    fit(2)
    return fit(4).samples == [0, 1]


accumulation = data_order


def random_state():
    straight = fit(4, "straight")
    fit(2)
    return fit(4).draws == straight.draws[:2] != straight.draws[2:]


def ends_as_a_straight_run():
    straight, again = (fit(6, folder).layer.weight for folder in ("straight", "again"))
    assert torch.equal(straight, again)
    return torch.equal(fit(6).layer.weight, straight)


def exact():
    fit(2)
    return not ends_as_a_straight_run()


exact_mid_epoch = exact


def sigterm():
    with contextlib.suppress(SystemExit):
        fit(6, at_step=lambda done: done == 2 and signal.raise_signal(signal.SIGTERM))
    return steps_in("run") == [2]


def interrupt():
    with contextlib.suppress(SystemExit):
        fit(6, at_step=lambda done: done == 3 and signal.raise_signal(signal.SIGINT))
    return saved("global_step") == [2, 2]


def saved(key):
    return [torch.load(path)[key] for path in Path("run").glob("*.ckpt")]


def saves_at_end():
    fit(3)
    return saved("global_step") == [2, 2]


def keeps_last_good():
    fit(8, keep=2, samples=SAMPLES.where(SAMPLES != 4, torch.nan))
    return [bool(state["layer.weight"].isnan().any()) for state in saved("state_dict")] == [True] * 3


def log_history():
    with contextlib.suppress(ZeroDivisionError):
        fit(4, at_step=lambda done: 1 / (done - 3), logger=CSVLogger("."))
    fit(4, logger=CSVLogger("."))
    logs = [path.read_text().splitlines() for path in sorted(Path().glob("lightning_logs/*/metrics.csv"))]
    return [[int(row["step"]) for row in csv.DictReader(log)] for log in logs] == [[0, 1, 2], [2, 3]]


def resume_per_rank():
    """One rank of two, whose epochs have 4 steps. Lightning calls the sampler's set_epoch."""

    def samples(steps, folder):
        return fit(steps, folder, sampler=DistributedSampler(SAMPLES, num_replicas=2, rank=0)).samples

    straight = samples(8, "straight")
    samples(6, "run")
    return samples(8, "run") == straight[4:6] != straight[6:]


def resume_other_world():
    """Two ranks have read rows 0 to 3 of the epoch. Rank 0 of four should go on with row 4."""
    fit(2, sampler=DistributedSampler(SAMPLES, num_replicas=2, rank=0, shuffle=False))
    resumed = fit(3, sampler=DistributedSampler(SAMPLES, num_replicas=4, rank=0, shuffle=False))
    return resumed.samples == [0]


def truncated_newest():
    fit(4)
    for name in ("last.ckpt", "step=4.ckpt"):
        os.truncate(f"run/{name}", 1000)
    try:
        fit(6)
    except (OSError, RuntimeError):
        return steps_in("run") == [2, 4]


def bit_flip():
    saved, path = fit(2).layer.weight.detach(), Path("run/last.ckpt")
    data = bytearray(path.read_bytes())
    data[data.index(saved.numpy().tobytes())] ^= 1
    path.write_bytes(data)
    return (fit(2).layer.weight != saved).sum() == 1


def power_cut():
    """Python makes no sync, so a power cut may leave the finished save empty."""
    with mock.patch.multiple(os, fsync=mock.DEFAULT, fdatasync=mock.DEFAULT, sync=mock.DEFAULT) as syncs:
        fit(2, keep=1)
    os.truncate("run/last.ckpt", 0)
    try:
        fit(4)
    except EOFError:
        return not any(sync.called for sync in syncs.values())


def synced_before_delete():
    """Lightning serializes to memory and writes from Python, so a sync would be one of these."""
    with mock.patch.multiple(os, fsync=mock.DEFAULT, fdatasync=mock.DEFAULT, sync=mock.DEFAULT) as syncs:
        fit(4, keep=1)
    return steps_in("run") == [4] and not any(sync.called for sync in syncs.values())


def no_litter():
    def die_in_the_next_write():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    Path("temporary").mkdir()
    for step in (4, 6, 8):
        if os.fork() == 0:
            tempfile.tempdir = "temporary"
            fit(step, at_step=lambda done, step=step: done == step - 1 and die_in_the_next_write())
            os._exit(0)
        os.wait()
    return [path.stat().st_size for path in Path("temporary").iterdir()].count(100) == 3


class Samples:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.read(index)


def epoch_of(read, workers=0):
    lightning.seed_everything(0, workers=True)
    fabric = lightning.Fabric(accelerator="cpu", devices=1, plugins=LightningEnvironment())
    return [
        float(batch) for batch in fabric.setup_dataloaders(DataLoader(Samples(read), num_workers=workers))
    ]


def draws_ignore_workers():
    one, again, two = (epoch_of(lambda _: random.random(), workers) for workers in (1, 1, 2))
    return one == again != two


def no_short_epoch():
    return epoch_of(lambda index: next(iter([])) if index == 2 else index) == [0, 1]


def stays_stopped():
    def last_step():
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=10,
            # This metric only gets worse.
            callbacks=[EarlyStopping("global_step", patience=2), ModelCheckpoint("run", save_last=True)],
            plugins=[LightningEnvironment()],
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Model(lambda _: None), DataLoader(SAMPLES), ckpt_path="last")
        return trainer.global_step

    return [last_step(), last_step()] == [24, 32]


def shows(clause):
    reproduce = globals()[clause.partition(".")[2].replace("-", "_")]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shown = bool(reproduce())
    print(f"{clause}: {'reproduced' if shown else 'not reproduced'}", flush=True)
    return shown


if not sys.argv[1:]:
    sys.exit(__doc__)
torch.set_num_threads(1)  # some cases fork
results = [shows(clause) for clause in sys.argv[1:]]
sys.exit(0 if all(results) else 1)
