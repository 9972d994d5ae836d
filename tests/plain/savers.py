"""Correct ways to save that are unlike the plain trainer's."""

import contextlib
import ctypes
import io
import multiprocessing
import os
import pickle
import shutil
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

from plain.trainer import PlainTrainer
from trainconform.backend import Snapshot

libc = ctypes.CDLL(None, use_errno=True)


class QueuesItsSaves(PlainTrainer):
    """Training never waits for a writer."""

    writers = 1

    def loop(self):
        self.writer, self.queued = ThreadPoolExecutor(self.writers), []
        super().loop()

    def save(self):
        if self.plan.background:
            self.queued.append(self.writer.submit(self.write, self.done, self.state()))
        else:
            super().save()

    def wait(self):
        for each in self.queued:
            each.result()


class WritesSideBySide(QueuesItsSaves):
    """A later save may overtake an earlier one."""

    writers = 2
    rotating = threading.Lock()

    def draft_for(self, path):
        return path.with_suffix(".draft")

    def rotate(self):
        with self.rotating:
            self.sync(self.folder)
            super().rotate()


class SkipsASaveWhileBusy(PlainTrainer):
    def save(self):
        if not self.writing or self.writing.done():
            super().save()


class ForksItsWriter(PlainTrainer):
    child = None

    def save(self):
        if not self.plan.background:
            return super().save()
        self.wait()
        self.child = multiprocessing.get_context("fork").Process(
            target=self.write, args=(self.done, self.state())
        )
        return self.child.start()

    def wait(self):
        if self.child:
            self.child.join()
            if self.child.exitcode:
                raise OSError("the writer failed")


class KeepsAPointer(PlainTrainer):
    """A restart goes by the file `latest` alone."""

    def write(self, step, state):
        if not (self.folder / "latest").exists() or step > self.latest():
            shutil.rmtree(self.folder / f"step-{step}", ignore_errors=True)
        super().write(step, state)
        self.point_to(step)
        super().rotate()

    def rotate(self):
        pass

    def point_to(self, step):
        (self.folder / "pointer").write_text(str(step))
        self.sync(self.folder / "pointer")
        (self.folder / "pointer").replace(self.folder / "latest")
        self.sync(self.folder)

    def latest(self):
        return int((self.folder / "latest").read_text())

    def resume(self):
        if (self.folder / "latest").exists():
            self.restore(Snapshot(self.latest(), self.folder / f"step-{self.latest()}"))


class SyncsTheFilesystem(PlainTrainer):
    """It writes under the final name, syncs once, and falls back from a snapshot that fails its checksums."""

    def write(self, step, state):
        (path := self.folder / f"step-{step}").mkdir(exist_ok=True)
        for name, arrays in state.items():
            self.write_part(path / f"{name}.npz", arrays)
        if libc.syncfs(os.open(path, os.O_RDONLY)):
            raise OSError(ctypes.get_errno(), "syncfs failed")
        self.rotate()

    def resume(self):
        with contextlib.suppress(IndexError):  # the first save was cut short
            super().resume()


class HasTwoSlots(PlainTrainer):
    """Each save overwrites the older of two files, with synchronous writes and a checksum."""

    one_slot = True
    flags = os.O_DSYNC

    def lock(self):
        for name in "ab":
            (self.folder / name).touch()
        self.sync(self.folder)

    def write(self, step, state):
        data = pickle.dumps(state)
        newest = self.oldest_first()[-1:]
        path = self.folder / ("b" if newest and newest[0].path.name == "a" else "a")
        with io.FileIO(os.open(path, os.O_WRONLY | self.flags), "w") as file:
            file.write(step.to_bytes(4) + len(data).to_bytes(4) + zlib.crc32(data).to_bytes(4) + data)

    def payload(self, path):
        stored = path.read_bytes()
        data = stored[12 : 12 + int.from_bytes(stored[4:8])]
        return data if zlib.crc32(data).to_bytes(4) == stored[8:12] else b""

    def snapshots(self, directory):
        paths = filter(self.payload, directory.glob("[ab]"))
        return [Snapshot(int.from_bytes(path.read_bytes()[:4]), path) for path in paths]

    def read(self, snapshot, name):
        return pickle.loads(self.payload(snapshot.path))[name]


class KeepsEverySnapshot(PlainTrainer):
    keeps_all = True

    def rotate(self):
        pass


class SavesAgainAfterAFailedSync(PlainTrainer):
    def write(self, step, state):
        try:
            super().write(step, state)
        except OSError:
            shutil.rmtree(self.folder / f"step-{step}", ignore_errors=True)
            super().write(step, state)


class IgnoresAFailedSyncOfItsNotes(PlainTrainer):
    """No restart reads them."""

    def rotate(self):
        super().rotate()
        (self.folder / "notes").write_text(f"saved at {self.done}")
        with contextlib.suppress(OSError):
            self.sync(self.folder / "notes")


class SavesInTheForegroundAnyway(PlainTrainer):
    def save(self):
        self.write(self.done, self.state())
