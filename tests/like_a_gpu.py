"""The plain backend with a GPU driver's habits, none of which is a fault. No GPU is involved."""

import _thread
import ctypes
import mmap
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from plain import PlainBackend, PlainLoader, PlainTrainer
from trainconform.backend import NotRun


class Driver:
    """It works only in the process that started it, and keeps a thread, a helper and shared memory."""

    owner = None
    uses = 0

    @classmethod
    def start(cls):
        assert cls.owner is None, "the device was started twice, or before a fork"
        cls.owner = os.getpid()
        cls.helper = subprocess.Popen([sys.executable, "-Sc", "import signal; signal.pause()"])
        with Path(f"/dev/shm/driver.{os.getpid()}").open("wb+") as file:
            file.truncate(8)
            cls.memory = mmap.mmap(file.fileno(), 8)
        cls.events = os.eventfd(0)
        # Unknown to `threading`, as a native thread is.
        _thread.start_new_thread(cls.poll, ())

    @classmethod
    def poll(cls):
        while True:
            cls.notify()
            time.sleep(0.002)

    @classmethod
    def notify(cls):
        try:
            os.eventfd_write(cls.events, 1)
        except OSError:
            os.abort()

    @classmethod
    def use(cls):
        assert cls.owner == os.getpid(), "the device is used in a fork, or was never started"
        # Callbacks on threads that then end. There are more each time, so that some ids are new.
        cls.uses += 1
        together = threading.Barrier(cls.uses + 1)
        for _ in range(cls.uses):
            _thread.start_new_thread(lambda: (threading.current_thread(), together.wait()), ())
        together.wait()


def compile_once(kernel):
    """The cache is outside the run's folder, and outlasts the process."""
    cached = Path(os.environ["KERNEL_CACHE"], kernel)
    if not cached.exists():
        draft = cached.with_suffix(f".{os.getpid()}")
        draft.write_bytes(bytes(100_000))
        draft.replace(cached)


class Loader(PlainLoader):
    def build(self, dataset, plan):
        Driver.use()
        return super().build(dataset, plan)


class Trainer(PlainTrainer):
    def train(self, plan, probe):
        Driver.use()
        return super().train(plan, probe)

    def write(self, step, state):
        compile_once(f"copy-{step}")
        super().write(step, state)


class LikeAGpu(PlainBackend):
    def start(self):
        Driver.start()

    def loader(self):
        return Loader()

    def trainer(self):
        return Trainer()


class UnsteadyTrainer(Trainer):
    """In every other save at which a fault is aimed, the driver's own writes come first, and meet it."""

    def write(self, step, state):
        tracers = [" ".join(process.cmdline()) for process in psutil.Process().children(recursive=True)]
        if any("inject=write" in command for command in tracers):
            turn = Path(os.environ["KERNEL_CACHE"], "turn")
            if turn.exists():
                turn.rmdir()
            else:
                turn.mkdir()
                for _ in range(50):
                    Driver.notify()
        super().write(step, state)


class Unsteady(LikeAGpu):
    def trainer(self):
        return UnsteadyTrainer()


class LacksItsDevice(PlainBackend):
    devices = ("cpu", "cuda")

    def start(self):
        raise NotRun("there is no device: plug one in")


class DiesAtTheStart(PlainBackend):
    def start(self):
        os.abort()


class HasRoomForOne(PlainBackend):
    """As a GPU in exclusive mode: a process that is not the child itself cannot start it."""

    def start(self):
        if os.getpid() != os.getsid(0):
            raise NotRun("the device is busy")


class LoadsTheDriver(PlainBackend):
    """`$MOCK_DRIVER` is a library that answers as libcuda does."""

    def __init__(self, device):
        super().__init__(device)
        self.driver = ctypes.CDLL(os.environ["MOCK_DRIVER"])

    def start(self):
        assert self.driver.cuInit(0) == 0, "CUDA was started before the fork"


class StartsCudaEarly(LoadsTheDriver):
    def __init__(self, device):
        super().__init__(device)
        self.driver.cuInit(0)
