"""A job on the standard library alone, with one way to sync its saves: syncs_job.py OUT WAY [STEPS]."""

import contextlib
import json
import os
import pickle
import random
import sqlite3
import sys
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OUT, WAY = Path(sys.argv[1]), sys.argv[2]
PATH, LOG, STEPS = OUT / "checkpoint", OUT / "log.jsonl", int(sys.argv[3]) if sys.argv[3:] else 4


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sealed(state):
    body = pickle.dumps(state)
    return zlib.crc32(body).to_bytes(4) + body


def unsealed(data):
    if not data[4:] or zlib.crc32(data[4:]).to_bytes(4) != data[:4]:
        raise ValueError("damaged")
    return pickle.loads(data[4:])


class Sound:
    def load(self):
        return unsealed(PATH.read_bytes()) if PATH.exists() else None

    def save(self, state):
        self.write(draft := OUT / "draft", state)
        draft.replace(PATH)
        self.sync_folder()

    def write(self, path, state):
        path.write_bytes(sealed(state))
        self.sync_file(path)

    def sync_file(self, path):
        sync(path)

    def sync_folder(self):
        sync(OUT)

    def finish(self):
        pass


class NeverSyncs(Sound):
    sync_file = sync_folder = lambda *_: None


class SkipsTheFolder(Sound):
    def sync_folder(self):
        pass


class SyncsTheFolderFirst(Sound):
    def save(self, state):
        self.write(draft := OUT / "draft", state)
        self.sync_folder()
        draft.replace(PATH)


class SyncsAfterTheRename(Sound):
    def save(self, state):
        (draft := OUT / "draft").write_bytes(sealed(state))
        draft.replace(PATH)
        self.sync_file(PATH)
        self.sync_folder()


class Overwrites(Sound):
    def save(self, state):
        self.write(PATH, state)
        self.sync_folder()


class UpdatesInPlace(Overwrites):
    def write(self, path, state):
        with path.open("r+b" if path.exists() else "wb") as file:
            file.write(sealed(state))
        self.sync_file(path)


class IgnoresAFilesError(Sound):
    def sync_file(self, path):
        with contextlib.suppress(OSError):
            sync(path)


class IgnoresAFoldersError(Sound):
    def sync_folder(self):
        with contextlib.suppress(OSError):
            sync(OUT)


class WarnsAndGoesOn(Sound):
    def sync_file(self, path):
        try:
            sync(path)
        except OSError as error:
            print("warning:", error)


class SyncsAgain(Sound):
    def sync_file(self, path):
        try:
            sync(path)
        except OSError:
            sync(path)


class WritesAgain(Sound):
    """It says nothing, and need not."""

    def save(self, state):
        try:
            super().save(state)
        except OSError:
            super().save(state)


class RemovesAFailedSave(Sound):
    """By then the new file has replaced the old."""

    def sync_folder(self):
        try:
            sync(OUT)
        except OSError:
            PATH.unlink()
            raise


class SkipsAFailedSave(Sound):
    def save(self, state):
        try:
            super().save(state)
        except OSError as error:
            print("not saved:", error)


class ReadsItsLog(Sound):
    def load(self):
        if LOG.exists():
            list(map(json.loads, LOG.read_text().splitlines()))
        return super().load()

    def save(self, state):
        for split in ("train", "test"):
            with LOG.open("a") as log:
                print(json.dumps({"step": state["step"], "split": split}), file=log)
        super().save(state)


class Numbered(Sound):
    """It keeps every checkpoint, and takes the newest that is whole."""

    def load(self):
        for path in sorted(OUT.glob("step-*"), reverse=True):
            with contextlib.suppress(ValueError):
                return unsealed(path.read_bytes())
        return None

    def save(self, state):
        self.write(OUT / f"step-{state['step']}", state)
        self.sync_folder()


class FallsBackOnUnsynced(Numbered):
    def sync_file(self, path):
        pass


class SyncsOnlyAtTheEnd(Numbered, NeverSyncs):
    def finish(self):
        for path in [*OUT.iterdir(), OUT]:
            sync(path)


class KeepsItsOwnNewest(Numbered):
    """It deletes only what it has saved since its start. Each save has a thread of its own."""

    def __init__(self):
        self.own = []

    def save(self, state):
        self.apart(self.rotate, state)
        self.own = [OUT / f"step-{state['step']}"]

    def apart(self, work, state):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(work, state).result()

    def rotate(self, state):
        Numbered.save(self, state)
        self.prune()

    def prune(self):
        for path in self.own:
            path.unlink()


class DeletesItsOwnFirst(KeepsItsOwnNewest):
    def rotate(self, state):
        self.prune()
        Numbered.save(self, state)


class DeletesItsOwnFirstInAChild(DeletesItsOwnFirst):
    def apart(self, work, state):
        import multiprocessing  # the other ways need not wait for it

        child = multiprocessing.get_context("fork").Process(target=work, args=[state])
        child.start()
        child.join()
        if child.exitcode:
            sys.exit("the save failed")


class DeletesItsOwnFirstAndSavesAtItsStart(DeletesItsOwnFirst):
    def load(self):
        if state := super().load():
            self.apart(self.save_again, state)
        return state

    def save_again(self, state):
        self.write(OUT / f"step-0{state['step']}", state)
        self.sync_folder()


class WarnsAndDeletesItsOwn(KeepsItsOwnNewest, WarnsAndGoesOn):
    pass


class MarksItsFolder(Sound):
    """A restart takes the newest folder that has a marker."""

    def load(self):
        for marker in sorted(OUT.glob("step-*/done"), reverse=True):
            return [unsealed((marker.parent / name).read_bytes()) for name in "abcdefg"][-1]
        return None

    def save(self, state):
        (folder := OUT / f"step-{state['step']}").mkdir(exist_ok=True)
        for name in "abcdefg":
            (folder / name).write_bytes(sealed(state))
        self.commit(folder)
        self.sync_folder()

    def commit(self, folder):
        for path in [*sorted(folder.iterdir()), folder]:
            sync(path)
        (folder / "done").touch()
        sync(folder)


class MarksBeforeItSyncs(MarksItsFolder):
    def commit(self, folder):
        sync(folder)
        (folder / "done").touch()
        super().commit(folder)


class MarksBeforeItSyncsTheNames(MarksItsFolder):
    def commit(self, folder):
        for path in folder.iterdir():
            sync(path)
        (folder / "done").touch()
        sync(folder)


class TwoSlots(Sound):
    def load(self):
        states = []
        for path in OUT.glob("slot-*"):
            with contextlib.suppress(ValueError):
                states.append(unsealed(path.read_bytes()))
        return max(states, key=lambda state: state["step"], default=None)

    def save(self, state):
        self.write(OUT / f"slot-{state['step'] % 2}", state)
        self.sync_folder()


class Journal(Sound):
    """SQLite syncs the journal's deletion only with EXTRA."""

    def __init__(self):
        self.database = sqlite3.connect(PATH)
        self.database.execute("pragma synchronous = extra")
        self.database.execute("create table if not exists state (id integer primary key, data blob)")

    def load(self):
        return next((unsealed(data) for (data,) in self.database.execute("select data from state")), None)

    def save(self, state):
        with self.database:
            self.database.execute("replace into state values (1, ?)", [sealed(state)])


class InAPool(Sound):
    """The folder's sync at the start has the same number as the thread's first call."""

    def __init__(self):
        sync(OUT)
        self.pool, self.saving = ThreadPoolExecutor(1), None

    def save(self, state):
        self.finish()
        self.saving = self.pool.submit(super().save, dict(state))

    def finish(self):
        if self.saving:
            self.saving.result()


class Overlaps(Numbered):
    """Each save's thread syncs only once the next save has written its file."""

    def __init__(self):
        self.threads, self.gate = [], threading.Event()

    def save(self, state):
        previous, self.gate, written = self.gate, threading.Event(), threading.Event()
        arguments = dict(state), written, self.gate
        self.threads.append(threading.Thread(target=self.save_slowly, args=arguments))
        self.threads[-1].start()
        written.wait()
        previous.set()
        for thread in self.threads[:-1]:
            thread.join()

    def save_slowly(self, state, written, gate):
        try:
            (path := OUT / f"step-{state['step']}").write_bytes(sealed(state))
        finally:
            written.set()
        gate.wait()
        self.sync_file(path)
        self.sync_folder()

    def finish(self):
        self.gate.set()
        for thread in self.threads:
            thread.join()


class OverlapsAndSkipsTheFolder(Overlaps, SkipsTheFolder):
    pass


store = globals()[WAY.title().replace("-", "")]()
state = store.load() or {"step": 0, "weights": [0.0] * 1500}
while state["step"] < STEPS:
    draws = random.Random(state["step"])
    state = {"step": state["step"] + 1, "weights": [0.9 * x + draws.random() for x in state["weights"]]}
    store.save(state)
store.finish()
(OUT / "final").write_bytes(pickle.dumps(state))
