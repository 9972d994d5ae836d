"""A job on the standard library alone, with one habit that is easy to misjudge: habits_job.py OUT HABIT."""

import contextlib
import ctypes
import errno
import functools
import json
import mmap
import os
import pickle
import random
import shutil
import sqlite3
import struct
import sys
import tempfile
import time
import zlib
from pathlib import Path

OUT, HABIT = Path(sys.argv[1]), sys.argv[2]
PATH = OUT / "checkpoint"
SLOT = 16384


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def sealed(state):
    body = pickle.dumps(state).ljust(SLOT - 4, b"\0")
    return zlib.crc32(body).to_bytes(4) + body


def unsealed(data):
    if zlib.crc32(data[4:]).to_bytes(4) != data[:4]:
        if HABIT != "warns-and-goes-on":
            raise ValueError("damaged")
        print("WARNING: bad checksum, the checkpoint is corrupt")
    return pickle.loads(data[4:])


class Renamed:
    """Sound, but for the habit."""

    def load(self):
        return unsealed(PATH.read_bytes()) if PATH.exists() else None

    def save(self, state, path=PATH):
        draft = self.draft()
        draft.write_bytes(sealed(state))
        sync(draft)
        self.commit(draft, path)
        sync(OUT)

    def draft(self):
        return OUT / "draft"

    def commit(self, draft, path):
        draft.replace(path)


class ReplacesFromTemporary(Renamed):
    def draft(self):
        return Path(tempfile.gettempdir(), "draft")


class MovesFromAFixedFolder(Renamed):
    def draft(self):
        return Path(sys.argv[3], "draft")

    def commit(self, draft, path):
        shutil.move(draft, path)


class SwallowsARename(Renamed):
    def commit(self, draft, path):
        with contextlib.suppress(OSError):
            draft.replace(path)


class SwallowsAFullDisk(Renamed):
    def save(self, state):
        try:
            super().save(state)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


class SwallowsAndPrintsRandomNames(Renamed):
    def save(self, state):
        print("saving through", "".join(random.SystemRandom().choices("ghijklmnop", k=8)))
        with contextlib.suppress(OSError):
            super().save(state)


class KeepsItsFileOpen(Renamed):
    file = None

    def save(self, state):
        self.file = self.file or PATH.open("r+b" if PATH.exists() else "wb", buffering=0)
        self.file.seek(0)
        self.file.write(sealed(state))
        os.fsync(self.file.fileno())


class Overwrites(KeepsItsFileOpen):
    def save(self, state):
        super().save(state)
        self.file = self.file.close()


class KeepsItsMap(Renamed):
    memory, size = None, SLOT

    def mapped(self):
        if self.memory is None:
            descriptor = os.open(PATH, os.O_RDWR | os.O_CREAT)
            os.ftruncate(descriptor, self.size)
            self.memory = mmap.mmap(descriptor, self.size)
        return self.memory

    def save(self, state):
        self.mapped()[:] = sealed(state)
        self.memory.flush()


class TwoSlots(Renamed):
    """Each save overwrites the older half of one file, and a restart takes the newest that is whole."""

    def load(self):
        states, data = [], PATH.read_bytes() if PATH.exists() else b""
        for slot in (data[:SLOT], data[SLOT:]):
            with contextlib.suppress(ValueError, EOFError):
                states.append(unsealed(slot))
        return max(states, key=lambda state: state["step"], default=None)

    def save(self, state):
        descriptor = os.open(PATH, os.O_RDWR | os.O_CREAT)
        data = sealed(state)
        while data:
            data = data[os.pwrite(descriptor, data, (state["step"] // 3 % 2 + 1) * SLOT - len(data)) :]
        os.fsync(descriptor)
        os.close(descriptor)
        sync(OUT)


class CommitsByItsHeader(KeepsItsMap):
    """Sound, because the header is stored last. No system call shows that."""

    size = 8 + 2 * SLOT

    def load(self):
        data = PATH.read_bytes() if PATH.exists() else b""
        at = int.from_bytes(data[:8])
        return unsealed(data[at : at + SLOT]) if at else None

    def save(self, state):
        at = 8 + state["step"] // 3 % 2 * SLOT
        self.mapped()[at : at + SLOT] = sealed(state)
        self.memory[:8] = at.to_bytes(8)
        self.memory.flush()


class Sqlite:
    def __init__(self):
        self.database = sqlite3.connect(PATH)
        self.database.execute("create table if not exists state (id integer primary key, data blob)")

    def load(self):
        return next((unsealed(data) for (data,) in self.database.execute("select data from state")), None)

    def save(self, state):
        with self.database:
            self.database.execute("replace into state values (1, ?)", [sealed(state)])


class WritesUnseen(Renamed):
    """Through Linux AIO, whose requests strace shows no more of than io_uring's."""

    def save(self, state):
        setup, submit, wait = {"x86_64": (206, 209, 208), "aarch64": (0, 2, 4)}[os.uname().machine]
        call, context = ctypes.CDLL(None).syscall, ctypes.c_ulong()
        data, descriptor = (
            ctypes.create_string_buffer(sealed(state), SLOT),
            os.open(PATH, os.O_RDWR | os.O_CREAT),
        )
        fields = struct.pack("QIIHhIQQq16x", 0, 0, 0, 1, 0, descriptor, ctypes.addressof(data), SLOT, 0)
        request = ctypes.create_string_buffer(fields)
        assert call(setup, 1, ctypes.byref(context)) == 0
        assert call(submit, context, 1, ctypes.byref(ctypes.c_void_p(ctypes.addressof(request)))) == 1
        assert call(wait, context, 1, 1, ctypes.create_string_buffer(32), None) == 1
        os.close(descriptor)


class ManyFiles:
    """A restart takes the newest folder that has the last file, and an empty one stops it."""

    def load(self):
        for last in sorted(OUT.glob("step-*/progress.json"), reverse=True):
            if self.is_whole(last):
                parts = [unsealed((last.parent / name).read_bytes()) for name in "abcdefg"]
                return parts[0] | json.loads(last.read_text())
        return None

    def is_whole(self, last):
        return True

    def save(self, state):
        (folder := OUT / f"step-{state['step']:02}").mkdir(exist_ok=True)
        for name in "abcdefg":
            (folder / name).write_bytes(sealed(state))
        (folder / "progress.json").write_text(json.dumps({"step": state["step"]}))
        shutil.rmtree(OUT / f"step-{state['step'] - 6:02}", ignore_errors=True)


class TrustsAnyBytes(ManyFiles):
    def is_whole(self, last):
        return last.stat().st_size


class ChecksItsLastFile(ManyFiles):
    def is_whole(self, last):
        return last.read_text().endswith("}")


class MarksTooEarly(Renamed):
    """Only the marker's name counts, and one more file follows it."""

    def load(self):
        for marker in sorted(OUT.glob("step-*/done"), reverse=True):
            return [unsealed((marker.parent / name).read_bytes()) for name in "abcdefg"][-1]
        return None

    def save(self, state):
        (folder := OUT / f"step-{state['step']:02}").mkdir(exist_ok=True)
        for name in "abcdefg":
            if name == "g":
                (folder / "done").touch()
            super().save(state, folder / name)


class AppendsToAnIndex(Renamed):
    """A restart takes the checkpoint that the index's last line names, if that line is whole."""

    def load(self):
        lines = PATH.read_text().split("\n") if PATH.exists() else []
        names = [line.rpartition("=")[2] for line in lines if self.is_whole(line)]
        return unsealed((OUT / names[-1]).read_bytes()) if names else None

    def is_whole(self, line):
        return line.endswith(".bin")

    def save(self, state):
        super().save(state, OUT / (name := f"step-{state['step']}.bin"))
        self.index().write(f"\nlatest={name}".encode())

    def index(self):
        return PATH.open("ab", buffering=0)


class KeepsItsIndexOpen(AppendsToAnIndex):
    index = functools.cache(AppendsToAnIndex.index)


class TrustsItsIndex(KeepsItsIndexOpen):
    def is_whole(self, line):
        return line


class LinksToTheBest(Renamed):
    best = (3,)

    def save(self, state):
        if state["step"] in self.best:
            super().save(state, OUT / f"best-{state['step']}")
        (OUT / "link").unlink(missing_ok=True)
        (OUT / "link").symlink_to(f"best-{max(each for each in self.best if each <= state['step'])}")
        (OUT / "link").replace(PATH)
        sync(OUT)


class LinksToALaterBest(LinksToTheBest):
    best = (3, 9, 12)


class LinksToEach(LinksToTheBest):
    best = (3, 6, 9, 12)


def train(store):
    state = store.load() or {"step": 0, "weights": [0.0] * 1500}
    # Early stopping: it ends after nine steps with no gain, counted from this start or from the first.
    limit = state["step"] + 9 if HABIT == "stops-later" else 12
    while state["step"] < limit:
        draws = random.Random(state["step"])
        state["weights"] = [0.9 * each + draws.random() for each in state["weights"]]
        state["step"] += 1
        if state["step"] % 3 == 0:
            store.save(state)
    return state


store = globals().get(HABIT.title().replace("-", ""), Renamed)()
is_resumed = PATH.exists()
result = train(store)
if HABIT == "links-to-each":
    store.save(result | {"step": 13})
if HABIT == "reports-only-the-time":
    result = {"finished": time.time()}
if HABIT == "reports-its-restarts":
    result["config"] = {"is_resumed": is_resumed}
(OUT / "final").write_bytes(pickle.dumps(result))
