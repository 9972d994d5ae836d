"""Paddle 3.3.1's DataLoader and its tuner."""

import gc
import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import paddle
from cases import error_of, in_fork, main
from paddle.incubate.autotune import set_config
from paddle.io import DataLoader, Dataset, IterableDataset

TUNING = {"dataloader": {"enable": True, "tuning_steps": 10}}


class Samples(Dataset):
    def __init__(self, read=int, count=24):
        self.read, self.count = read, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.array([self.read(index)])


def epoch(dataset, **options):
    np.random.seed(0)
    paddle.seed(0)
    return [batch.numpy().item() for batch in DataLoader(dataset, **options)]


def draw(index):
    return np.random.random()


def failing(error):
    def read(index):
        if index == 5:
            raise error("sample 5 is bad")
        return index

    return Samples(read)


def draws_ignore_workers():
    return epoch(Samples(draw)) == epoch(Samples(draw)) != epoch(Samples(draw), num_workers=1)


def stream_not_duplicated():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(np.arange(3).reshape(3, 1))

    return sorted(epoch(Stream(), num_workers=2)) == [0, 0, 1, 1, 2, 2]


def no_short_epoch():
    return epoch(failing(StopIteration)) == [0, 1, 2, 3, 4]


def outlive_a_killed_consumer():
    def read_and_die():
        for count, _ in enumerate(DataLoader(Samples(count=200), num_workers=2)):
            if count == 4:
                Path("workers").write_text(
                    " ".join(str(each.pid) for each in multiprocessing.active_children())
                )
                signal.raise_signal(signal.SIGKILL)

    in_fork(read_and_die)
    time.sleep(20)
    alive = False
    for worker in Path("workers").read_text().split():
        status = Path(f"/proc/{worker}/status")
        if status.exists() and "zombie" not in status.read_text():
            alive = True
            os.kill(int(worker), signal.SIGKILL)
        for block in Path("/dev/shm").glob(f"paddle_{worker}_*"):
            block.unlink()
    print("workers outlive their killed consumer:", alive)
    return alive


def no_leftovers():
    after_a_kill = outlive_a_killed_consumer()
    for _ in range(3):
        for _ in DataLoader(Samples(count=200), num_workers=2):
            break
    gc.collect()
    time.sleep(10)
    return after_a_kill and len(multiprocessing.active_children()) == 6


def same_draws():
    untuned = epoch(Samples(draw))
    set_config(TUNING)
    return epoch(Samples(draw)) != untuned


def any_loader():
    set_config(TUNING)
    no_batch = error_of(lambda: DataLoader(Samples(), batch_size=32, drop_last=True))
    plain_list = error_of(lambda: DataLoader(Samples(), batch_sampler=[[0, 1]]))
    return isinstance(no_batch, ZeroDivisionError) and isinstance(plain_list, AttributeError)


def enable_alone():
    set_config({"dataloader": {"enable": True}})
    return not paddle.io.reader.USE_AUTOTUNE


def finds_faster_setting():
    multiprocessing.cpu_count = lambda: 2
    set_config(TUNING)
    return DataLoader(Samples(lambda index: time.sleep(0.05) or index)).num_workers == 0


main(globals())
