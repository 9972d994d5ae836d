"""MMEngine 0.10.7's strict deviations, by clause: `python strict.py crash.bit-flip [CLAUSE ...]`.

It exits with 0 if each shows. Each core deviation has a script of its own.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch._dynamo  # once, and not at each fork's first optimizer
from mmengine.evaluator import BaseMetric
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, LoggerHook
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner, set_random_seed
from mmengine.utils.dl_utils import set_multi_processing

os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # or no checkpoint loads on torch 2.6 or later
FORK = multiprocessing.get_context("fork")


class Model(BaseModel):
    """It records each step's samples and one draw."""

    def __init__(self, in_step):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(4))
        self.in_step, self.course = in_step, []

    def forward(self, rows, mode):
        if mode == "predict":
            return [None]
        self.course.append((rows.tolist(), torch.rand(()).item()))
        return {"loss": self.weight.sum() * (self.in_step(len(self.course)) or 0.0)}


class NeverImproves(BaseMetric):
    def process(self, data_batch, data_samples):
        self.results.append(None)

    def compute_metrics(self, results):
        return {"loss": 1.0}


def loader(dataset, sampler, **settings):
    sampler, collation = {"type": sampler, "shuffle": False}, {"type": "default_collate"}
    return {"dataset": dataset, "sampler": sampler, "collate_fn": collation, **settings}


def train(steps, every=1, keep=-1, in_step=lambda step: None, folder="run", **settings):
    """Returns the model. `in_step` gets the count of this start's steps, and may return a gradient."""
    model, on_ranks = Model(in_step), torch.distributed.is_initialized()
    saves = CheckpointHook(every, by_epoch=False, max_keep_ckpts=keep)
    Runner(
        MMDistributedDataParallel(model) if on_ranks else model,
        folder,
        train_dataloader=loader([(row,) for row in range(48)], "InfiniteSampler", batch_size=4),
        train_cfg={"by_epoch": False, "max_iters": steps, "val_interval": 1},
        optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}},
        default_hooks={"checkpoint": saves, "logger": LoggerHook(interval=1)},
        randomness={"seed": 0},
        resume=True,
        launcher="pytorch" if on_ranks else "none",
        log_level="ERROR",
        **settings,
    ).train()
    return model


def on_ranks(count, steps, **settings):
    """Returns each rank's course."""

    def run(rank):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = torch.distributed.FileStore(f"{meeting}/store", count)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=count)
        answers.put((rank, train(steps, **settings).course))
        torch.distributed.destroy_process_group()

    answers, meeting = FORK.Queue(), tempfile.mkdtemp(dir=".")
    ranks = [FORK.Process(target=run, args=[rank]) for rank in range(count)]
    for rank in ranks:
        rank.start()
    courses = dict(answers.get(timeout=300) for _ in ranks)
    for rank in ranks:
        rank.join()
    return courses


def moved_folder():
    train(1)
    Path("run").rename("moved")
    return isinstance(error_of(lambda: train(2, folder="moved")), FileNotFoundError)


def keeps_last_good():
    train(4, keep=2, in_step=lambda step: step == 3 and torch.nan)
    weights = [torch.load(f"run/{name}")["state_dict"]["weight"] for name in files_left()]
    return [bool(weight.isnan().all()) for weight in weights] == [True] * 2


def moments_follow_parameters():
    encoder, decoder = (torch.nn.Parameter(torch.ones(())) for _ in range(2))
    saved, resumed = (
        OptimWrapper(torch.optim.Adam(each)) for each in ([encoder, decoder], [decoder, encoder])
    )
    saved.update_params(encoder - decoder)
    resumed.load_state_dict(saved.state_dict())
    return resumed.optimizer.state[encoder]["exp_avg"] == saved.optimizer.state[decoder]["exp_avg"] < 0


class Samples:
    def __init__(self, read):
        self.read, self.generator = read, np.random.default_rng(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(self, index)


def epoch(read, workers):
    set_multi_processing()
    settings = loader(Samples(read), "DefaultSampler", num_workers=workers)
    return [batch.item() for batch in Runner.build_dataloader(settings, seed=set_random_seed(0))]


def own_generator():
    return [len(set(epoch(lambda data, _: data.generator.random(), count))) for count in (0, 2)] == [8, 4]


def draws_ignore_workers():
    one, again, two = (epoch(lambda *_: torch.rand(()), count) for count in (1, 1, 2))
    return one == again != two


def no_short_epoch():
    return epoch(lambda _, index: next(iter([])) if index == 5 else index, 0) == [0, 1, 2, 3, 4]


def repeats_the_first_draw(straight, resumed):
    """The restart is from step 2, and has the right samples."""
    return resumed[0][0] == straight[2][0] and resumed[0][1] == straight[0][1] != straight[2][1]


def random_state():
    straight, _ = train(3, folder="straight"), train(2)
    return repeats_the_first_draw(straight.course, train(3).course)


exact = exact_mid_epoch = random_state


def stays_stopped():
    def steps_made():
        validation = {"val_dataloader": loader([(0,)], "DefaultSampler"), "val_evaluator": [NeverImproves()]}
        return len(
            train(20, custom_hooks=[EarlyStoppingHook("loss", patience=2)], val_cfg={}, **validation).course
        )

    return [steps_made(), steps_made()] == [3, 3]


def sigterm():
    def terminate(step):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)

    job = FORK.Process(target=lambda: train(8, every=100, in_step=terminate))
    job.start()
    job.join()
    return job.exitcode == -signal.SIGTERM and files_left() == []


def interrupted_in_step_4():
    with contextlib.suppress(KeyboardInterrupt):
        train(8, every=2, in_step=lambda step: step == 4 and signal.raise_signal(signal.SIGINT))


def interrupt():
    interrupted_in_step_4()
    return files_left() == ["iter_2.pth"]


def log_history():
    def in_a_process(action):
        """A Runner shares its log with an earlier one of the same process and second."""
        job = FORK.Process(target=action)
        job.start()
        job.join()

    in_a_process(interrupted_in_step_4)
    in_a_process(lambda: train(4))
    logs = sorted(Path("run").glob("*/vis_data/scalars.json"))
    return [json.loads(row)["step"] for log in logs for row in log.read_text().splitlines()] == [
        1,
        2,
        3,
        3,
        4,
    ]


def power_cut():
    """Python makes no sync, so a power cut may leave the finished save empty."""
    with mock.patch.multiple(os, fsync=mock.DEFAULT, fdatasync=mock.DEFAULT, sync=mock.DEFAULT) as syncs:
        train(2, keep=1)
    os.truncate("run/iter_2.pth", 0)
    return not any(sync.called for sync in syncs.values()) and error_of(lambda: train(3))


def synced_before_delete():
    with mock.patch("os.fsync") as fsync, mock.patch("os.fdatasync") as fdatasync:
        train(2, keep=1)
    return files_left() == ["iter_2.pth"] and not fsync.called and not fdatasync.called


def truncated_newest():
    train(2)
    newest = Path("run/iter_2.pth")
    os.truncate(newest, newest.stat().st_size // 2)
    return error_of(lambda: train(3)) is not None


def bit_flip():
    weight = train(1).weight.detach().numpy().tobytes()
    newest, flipped = Path("run/iter_1.pth"), bytes([weight[0] ^ 1]) + weight[1:]
    newest.write_bytes(newest.read_bytes().replace(weight, flipped))
    return train(2).weight.detach().numpy().tobytes() == flipped


def resume_per_rank():
    straight, _, resumed = on_ranks(2, 3, folder="straight"), on_ranks(2, 2), on_ranks(2, 3)
    return all(repeats_the_first_draw(straight[rank], resumed[rank]) for rank in range(2))


def resume_other_world():
    """Two ranks have read rows 0 to 15 of the epoch. Rank 0 of three should go on from row 16."""
    on_ranks(2, 2)
    return on_ranks(3, 3)[0][0][0] == [24, 27, 30, 33]


def files_left():
    return sorted(path.name for path in Path("run").glob("*.pth"))


def error_of(action):
    try:
        action()
    except Exception as error:
        print(f"raised {error!r}")
        return error
    return None


def shows(clause):
    """Each case has a process, since MMEngine keeps its loggers and its message hub in globals."""
    case = globals()[clause.partition(".")[2].replace("-", "_")]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        process = FORK.Process(target=lambda: sys.exit(not case()))
        process.start()
        process.join()
    print(f"{clause}: {'not reproduced' if process.exitcode else 'reproduced'}", flush=True)
    return not process.exitcode


if __name__ == "__main__":
    shown = [shows(clause) for clause in sys.argv[1:]]
    sys.exit(not all(shown) if shown else __doc__)
