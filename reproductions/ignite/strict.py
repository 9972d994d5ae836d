"""Ignite 0.5.5's strict deviations, by clause: `python strict.py crash.bit-flip [CLAUSE ...]`.

It exits with 0 if each shows. Each core deviation has a script of its own.
"""

import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint, DiskSaver, EarlyStopping

FORK = multiprocessing.get_context("fork")


def train(
    steps,
    keep=3,
    resume=None,
    seed=0,
    shuffle=False,
    ranks=1,
    after_step=lambda step: None,
    every=1,
    rate=0.0,
):
    """Four steps to an epoch. Returns each step's samples and draw, and the last weight."""
    torch.manual_seed(seed)
    course, model = {}, torch.nn.Linear(4, 1)

    def step(engine, batch):
        course[engine.state.iteration] = (batch.tolist(), torch.rand(()).item())
        if engine.state.iteration == 3:
            model.weight.data -= rate

    engine = Engine(step)
    objects = {"trainer": engine, "model": model}
    checkpoint = Checkpoint(objects, DiskSaver(".", require_empty=False), n_saved=keep)
    engine.add_event_handler(Events.ITERATION_COMPLETED(every=every), checkpoint)
    engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: after_step(engine.state.iteration))
    if resume:
        Checkpoint.load_objects(objects, f"checkpoint_{resume}.pt")
    loader = torch.utils.data.DataLoader(range(16), 4, shuffle)
    if ranks > 1:  # rank 0's share
        sampler = torch.utils.data.DistributedSampler(range(48), ranks, rank=0, shuffle=False)
        loader = torch.utils.data.DataLoader(range(48), 4, sampler=sampler)
    engine.run(loader, max_iters=steps)
    return course, model.weight.detach().numpy().tobytes()


def limit_lowered():
    train(5, keep=5)
    train(8, keep=2, resume=5)
    return len(list(Path().iterdir())) == 5 + 2


def rejected_load_changes_nothing():
    layer = torch.nn.Linear(2, 2)
    state = {"weight": torch.full([2, 2], 7.0), "bias": torch.zeros(3)}
    return error_of(lambda: Checkpoint.load_objects({"model": layer}, state)) and (layer.weight == 7).all()


def straight_and_resumed(stop, **options):
    return train(8, keep=None, **options)[0], train(8, keep=None, resume=stop, **options)[0]


def epoch_order():
    straight, resumed = straight_and_resumed(4, shuffle=True)
    return resumed[5][0] == straight[1][0] != straight[5][0]


def data_order():
    straight, resumed = straight_and_resumed(6)
    return resumed[7][0] == straight[5][0] != straight[7][0]


accumulation = exact = exact_mid_epoch = data_order


def random_state():
    straight, resumed = straight_and_resumed(4)
    return resumed[5][1] == straight[1][1] != straight[5][1]


def sigterm():
    before = signal.getsignal(signal.SIGTERM)
    during = []
    train(1, after_step=lambda step: during.append(signal.getsignal(signal.SIGTERM)))
    return during == [before] == [signal.SIG_DFL]


def interrupt():
    with contextlib.suppress(KeyboardInterrupt):
        train(8, every=2, after_step=lambda step: step == 3 and signal.raise_signal(signal.SIGINT))
    return list(Path().iterdir()) == [Path("checkpoint_2.pt")]


def stays_stopped():
    def last_step(resume=None):
        engine = Engine(lambda engine, batch: None)
        stopping = EarlyStopping(2, lambda engine: -engine.state.iteration, engine)
        objects = {"trainer": engine, "stopping": stopping}
        for handler in (stopping, Checkpoint(objects, DiskSaver(".", require_empty=False))):
            engine.add_event_handler(Events.ITERATION_COMPLETED, handler)
        if resume:
            Checkpoint.load_objects(objects, f"checkpoint_{resume}.pt")
        return engine.run(range(9)).iteration

    return last_step() == 3 and last_step(resume=3) == 4


def saves_at_end():
    train(3, every=2)
    return list(Path().iterdir()) == [Path("checkpoint_2.pt")]


def keeps_last_good():
    train(4, keep=2, rate=torch.nan)
    return [bool(torch.load(path)["model"]["weight"].isnan().all()) for path in Path().iterdir()] == [
        True
    ] * 2


def power_cut():
    """Python makes no sync, so a power cut may leave the finished save empty."""
    with mock.patch.multiple(os, fsync=mock.DEFAULT, fdatasync=mock.DEFAULT, sync=mock.DEFAULT) as syncs:
        train(2, keep=1)
    os.truncate("checkpoint_2.pt", 0)
    return not any(sync.called for sync in syncs.values()) and error_of(lambda: train(3, resume=2))


def synced_before_delete():
    listings = []

    class Watched(DiskSaver):
        def remove(self, filename):
            super().remove(filename)
            listings.append(list(Path().iterdir()))

    engine = Engine(lambda engine, batch: None)
    engine.add_event_handler(Events.ITERATION_COMPLETED, Checkpoint({"trainer": engine}, Watched(".")))
    engine.run(range(2))
    return listings == [[]]


def no_litter():
    def die_in_the_next_write(step):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    for done in range(3):
        options = {"resume": done, "after_step": die_in_the_next_write}
        job = FORK.Process(target=train, args=(done + 2,), kwargs=options)
        job.start()
        job.join()
    return [path.stat().st_size for path in Path().iterdir()].count(100) == 3


def bit_flip():
    _, weight = train(2)
    flipped, path = bytes([weight[0] ^ 1]) + weight[1:], Path("checkpoint_2.pt")
    path.write_bytes(path.read_bytes().replace(weight, flipped))
    return train(3, resume=2)[1] == flipped


def _one_rank(rank, results):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_RANK=str(rank))
    store = torch.distributed.FileStore("store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    straight, _ = train(3, keep=None, seed=rank)
    torch.distributed.barrier()
    resumed, _ = train(3, keep=None, resume=2, seed=rank)
    results.put((straight[1], straight[3], resumed[3]))
    torch.distributed.barrier()


def resume_per_rank():
    results = FORK.Queue()
    ranks = [FORK.Process(target=_one_rank, args=(rank, results), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    courses = [results.get(timeout=120) for _ in ranks]
    for rank in ranks:
        rank.join()
    return all(resumed == first != third for first, third, resumed in courses)


def resume_other_world():
    """Two ranks have read rows 0 to 15 of the epoch. Rank 0 of three should go on from row 16."""
    train(2, ranks=2)
    return train(3, resume=2, ranks=3)[0][3][0] == [0, 3, 6, 9]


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
