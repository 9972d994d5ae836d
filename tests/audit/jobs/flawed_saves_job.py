"""A job with one flaw in its save: flawed_saves_job.py OUT FLAW. A comment marks each flaw's guilty line."""

import contextlib
import os
import pickle
import random
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

OUT, FLAW = Path(sys.argv[1]), sys.argv[2]
PATH, DRAFT = OUT / "last", OUT / "draft"


def publish(data, path):
    DRAFT.write_bytes(data)  # swallows, unchecked_future
    DRAFT.replace(path)  # unsynced


def link_to(name):
    DRAFT.unlink(missing_ok=True)
    DRAFT.symlink_to(name)
    DRAFT.replace(PATH)  # links_first


def unsynced(data, step):
    publish(data, PATH)


def in_place(data, step):
    PATH.write_bytes(data)  # in_place, in_a_thread


def in_a_thread(data, step):
    with ThreadPoolExecutor() as pool:
        pool.submit(in_place, data, step).result()


def through_cp(data, step):
    DRAFT.write_bytes(data)
    subprocess.run(["cp", DRAFT, PATH], check=True)


def numbered(data, step):
    (OUT / f"step-{step}").write_bytes(data)  # numbered


def moves(data, step):
    (draft := Path(tempfile.gettempdir(), "draft")).write_bytes(data)
    shutil.move(draft, PATH)  # moves


def dangles(data, step):
    publish(data, OUT / f"step-{step}")
    (OUT / f"step-{step - 1}").unlink(missing_ok=True)  # dangles
    link_to(f"step-{step}")


def links_first(data, step):
    link_to(f"step-{step}")
    publish(data, OUT / f"step-{step}")


def relinks(data, step):
    publish(data, OUT / f"step-{step}")
    PATH.unlink(missing_ok=True)  # relinks
    PATH.symlink_to(f"step-{step}")


def stale_pointer(data, step):
    publish(data, OUT / f"step-{step}")
    (OUT / f"step-{step - 1}").unlink(missing_ok=True)  # stale_pointer
    publish(f"step-{step}\n".encode(), PATH)


def renames_open_file(data, step):
    with DRAFT.open("wb", buffering=1 << 20) as file:
        file.write(data)
        DRAFT.replace(PATH)  # renames_open_file


def renames_anyway(data, step):
    try:
        DRAFT.write_bytes(data)
    finally:
        DRAFT.replace(PATH)  # renames_anyway


def swallows(data, step):
    with contextlib.suppress(OSError):
        publish(data, PATH)


def unchecked_future(data, step):
    with ThreadPoolExecutor() as pool:
        pool.submit(publish, data, PATH)


def unsynced_folder(data, step):
    with DRAFT.open("wb", buffering=0) as file:
        file.write(data)
        os.fsync(file.fileno())
    DRAFT.replace(OUT / f"step-{step}")
    (OUT / f"step-{step - 1}").unlink(missing_ok=True)  # unsynced_folder


def unverified(data, step):
    publish(data, PATH)


def newest():
    if FLAW in ("numbered", "unsynced_folder"):
        return max(OUT.glob("step-*"), default=None)
    if FLAW == "stale_pointer" and PATH.exists():
        return OUT / PATH.read_text().strip()
    return PATH if PATH.exists() else None


state = {"step": 0, "weights": [0.0] * 1500}
if path := newest():
    state = pickle.loads(path.read_bytes())  # unverified
while state["step"] < 4:
    draws = random.Random(state["step"])
    state = {"step": state["step"] + 1, "weights": [0.9 * each + draws.random() for each in state["weights"]]}
    globals()[FLAW](pickle.dumps(state), state["step"])
(OUT / "final").write_bytes(pickle.dumps(state))
