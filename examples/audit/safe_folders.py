"""Makes a framework's `checkpoint-STEP` folders safe to resume from. See docs/audit-fixes.md.

A folder counts only once it has a list of checksums, which is added in one step after all else is on disk.
So to continue a run that began without this file, first call `commit` on its last finished folder.
"""

import hashlib
import json
import os
import shutil
from pathlib import Path

CHECKSUMS = "checksums.json"


def commit(out, step, keep=2, best=None):
    """Call it in one process, once all have saved. It deletes older folders, except the path `best`."""
    folder = Path(out, f"checkpoint-{step}").resolve()
    draft = folder / f"{CHECKSUMS}.tmp"
    files = [path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(CHECKSUMS)]
    checksums = {str(path.relative_to(folder)): _checksum(path) for path in sorted(files)}
    draft.write_text(json.dumps(checksums))
    for path in [*folder.rglob("*"), folder, folder.parent, folder.parent.parent]:
        _sync(path)
    draft.replace(folder / CHECKSUMS)
    _sync(folder)

    oldest_kept = _committed(out)[-keep:][0]
    for old in _folders(out):
        if _step(old) < min(step, _step(oldest_kept)) and not (best and old.name == Path(best).name):
            shutil.rmtree(old)


def newest(out):
    """The newest committed folder, or None. It raises an error if that folder is damaged."""
    for folder in _committed(out)[-1:]:
        for name, checksum in json.loads((folder / CHECKSUMS).read_text()).items():
            if _checksum(folder / name) != checksum:
                raise ValueError(f"{folder / name} is damaged; delete {folder} to go back to the one before")
        return str(folder)
    # A kill in the first save leaves one folder. More are an earlier run's, which must not be lost.
    if len(folders := _folders(out)) > 1:
        raise ValueError(f"no folder is committed; if {folders[-1]} is finished, call commit() on it once")
    return None


def _folders(out):
    found = Path(out).glob("checkpoint-*")
    return sorted((each for each in found if each.name.removeprefix("checkpoint-").isdecimal()), key=_step)


def _committed(out):
    return [folder for folder in _folders(out) if (folder / CHECKSUMS).exists()]


def _step(folder):
    return int(folder.name.removeprefix("checkpoint-"))


def _checksum(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
