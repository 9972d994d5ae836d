"""pytorch-pfn-extras 0.9.0's strict deviations, by clause: `python strict.py crash.bit-flip [CLAUSE ...]`.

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

import pytorch_pfn_extras as ppe
import torch
import torch._dynamo  # once, and not at each fork's first optimizer

FORK = multiprocessing.get_context("fork")


def train(
    steps, every=1, seed=0, shuffle=False, ranks=1, in_step=lambda step: None, extensions=(), **options
):
    """Four steps to an epoch. Returns each step's samples and draw, and the last weight's bytes."""
    torch.manual_seed(seed)
    course, model = {}, ppe.to(torch.nn.Linear(4, 1), "cpu")

    class Logic(ppe.handler.Logic):
        def train_step(self, models, optimizers, index, batch):
            course[trainer.iteration + 1] = (batch.tolist(), torch.rand(()).item())
            in_step(trainer.iteration + 1)

    optimizer = torch.optim.SGD(model.parameters())
    trainer = ppe.engine.create_trainer(
        model, optimizer, 0, stop_trigger=(steps, "iteration"), out_dir="run", logic=Logic()
    )
    for extension in extensions:
        trainer.extend(extension)
    trainer.extend(ppe.training.extensions.snapshot(autoload=True, **options), trigger=(every, "iteration"))
    loader = torch.utils.data.DataLoader(range(16), 4, shuffle)
    if ranks > 1:  # rank 0's share
        sampler = torch.utils.data.DistributedSampler(range(48), ranks, rank=0, shuffle=False)
        loader = torch.utils.data.DataLoader(range(48), 4, sampler=sampler)
    trainer.run(loader)
    return course, model.weight.detach().numpy().tobytes()


def straight_and_resumed(stop, **options):
    straight, _ = train(8, every=100, **options)
    train(stop, every=stop, **options)
    return straight, train(8, every=100, **options)[0]


def on_interrupt():
    def interrupt(step):
        if step == 3:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        train(8, every=100, in_step=interrupt, snapshot_on_error=True)
    after_interrupt = files_left()
    error_of(lambda: train(8, every=100, in_step=lambda step: 1 / (step - 3), snapshot_on_error=True))
    return after_interrupt == [] and files_left() == ["snapshot_iter_2"]


def ignores_mtime():
    train(4, every=2)
    os.utime("run/snapshot_iter_4", (0, 0))
    return min(train(6)[0]) == 3


def epoch_order():
    straight, resumed = straight_and_resumed(4, shuffle=True)
    return resumed[5][0] == straight[1][0] != straight[5][0]


def data_order():
    straight, resumed = straight_and_resumed(2)
    return resumed[3][0] == straight[1][0] != straight[3][0]


def random_state():
    straight, resumed = straight_and_resumed(4)
    return resumed[5][1] == straight[1][1] != straight[5][1]


def exact():
    straight, resumed = straight_and_resumed(2, shuffle=True)
    return resumed[3] != straight[3]


exact_mid_epoch = exact


def sigterm():
    job = FORK.Process(target=lambda: train(8, every=100, in_step=terminate, snapshot_on_error=True))

    def terminate(step):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)

    job.start()
    job.join()
    return job.exitcode == -signal.SIGTERM and files_left() == []


def interrupt():
    with contextlib.suppress(KeyboardInterrupt):
        train(8, every=2, in_step=lambda step: step == 4 and signal.raise_signal(signal.SIGINT))
    return files_left() == ["snapshot_iter_2"]


def stays_stopped():
    def last_epoch():
        stop = ppe.training.triggers.EarlyStoppingTrigger(monitor="loss", patience=2)
        manager = ppe.training.ExtensionsManager(
            torch.nn.Linear(1, 1), {}, 0, iters_per_epoch=1, out_dir="run", stop_trigger=stop
        )
        manager.extend(ppe.training.extensions.snapshot(autoload=True))
        while not manager.stop_trigger:
            with manager.run_iteration():
                ppe.reporting.report({"loss": manager.epoch})
        return manager.epoch

    return last_epoch() == 3 and last_epoch() == 6


def saves_at_end():
    train(3, every=2)
    return files_left() == ["snapshot_iter_2"]


def keeps_last_good():
    def diverge(manager):
        if manager.iteration == 3:
            manager.models["main"].weight.data.fill_(torch.nan)

    train(4, extensions=[diverge], n_retains=2)
    states = [torch.load(path, weights_only=False) for path in Path("run").iterdir()]
    return [bool(state["models"]["main"]["weight"].isnan().all()) for state in states] == [True] * 2


def log_history():
    def rows_after(steps):
        train(steps, every=100, extensions=[ppe.training.extensions.LogReport(trigger=(1, "iteration"))])
        return [row["iteration"] for row in json.loads(Path("run/log").read_text())]

    return rows_after(4) == [1, 2, 3, 4] and rows_after(1) == [1] and files_left() == ["log"]


def power_cut():
    """Python makes no sync, so a power cut may leave the finished save empty."""
    with mock.patch.multiple(os, fsync=mock.DEFAULT, fdatasync=mock.DEFAULT, sync=mock.DEFAULT) as syncs:
        train(2, n_retains=1)
    os.truncate("run/snapshot_iter_2", 0)
    return not any(sync.called for sync in syncs.values()) and error_of(lambda: train(3))


def synced_before_delete():
    with mock.patch("os.fsync") as fsync, mock.patch("os.fdatasync") as fdatasync:
        train(2, n_retains=1)
    return files_left() == ["snapshot_iter_2"] and not fsync.called and not fdatasync.called


def truncated_newest():
    train(4, every=2)
    newest = Path("run/snapshot_iter_4")
    os.truncate(newest, newest.stat().st_size // 2)
    return error_of(lambda: train(6)) is not None


def bit_flip():
    _, weight = train(2, every=2)
    newest = Path("run/snapshot_iter_2")
    flipped = bytes([weight[0] ^ 1]) + weight[1:]
    newest.write_bytes(newest.read_bytes().replace(weight, flipped))
    return train(3)[1] == flipped


def resume_per_rank():
    def run_rank(rank, steps, every, answers):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = torch.distributed.FileStore(f"store-{steps}-{every}", 2)
        torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
        answers.put((rank, train(steps, every, seed=rank, saver_rank=0)[0]))
        torch.distributed.destroy_process_group()

    def launch(steps, every):
        answers = FORK.Queue()
        ranks = [FORK.Process(target=run_rank, args=(rank, steps, every, answers)) for rank in range(2)]
        for rank in ranks:
            rank.start()
        courses = dict(answers.get(timeout=300) for _ in ranks)
        for rank in ranks:
            rank.join()
        return courses

    straight, _, resumed = launch(8, 100), launch(6, 6), launch(8, 50)
    return all(resumed[rank][7][0] == straight[rank][5][0] != straight[rank][7][0] for rank in range(2))


def resume_other_world():
    """Two ranks have read rows 0 to 15 of the epoch. Rank 0 of three should go on from row 16."""
    train(2, ranks=2)
    return train(3, ranks=3)[0][3][0] == [0, 3, 6, 9]


def rejected_load_changes_nothing():
    layer = torch.nn.Linear(2, 2)
    manager = ppe.training.ExtensionsManager(layer, {}, 1, iters_per_epoch=1)
    state = manager.state_dict()
    state["models"]["main"] = {"weight": torch.full([2, 2], 7.0), "bias": torch.zeros(3)}
    return error_of(lambda: manager.load_state_dict(state)) and (layer.weight == 7).all()


def files_left():
    return sorted(path.name for path in Path("run").iterdir())


def error_of(action):
    try:
        action()
    except Exception as error:
        print(f"raised {error!r}")
        return error
    return None


def main():
    shown = []
    for clause in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            shown.append(globals()[clause.partition(".")[2].replace("-", "_")]())
        print(f"{clause}: {'reproduced' if shown[-1] else 'not reproduced'}", flush=True)
    return 0 if shown and all(shown) else 1


if __name__ == "__main__":
    sys.exit(main())
