"""Turns a folder's images, taken between a save's file operations, into the states that a kill can leave."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from trainconform.faults.image import Image, describe_change


@dataclass(frozen=True)
class CrashState:
    point: str
    """Where the kill landed, such as "killed after deleting X, before renaming Y to Z"."""
    image: Image
    mid_write: bool = False
    finished: bool = False
    """The save was over."""


def crash_states(images: list[Image]) -> list[CrashState]:
    """One for each distinct image, and one for the first, a middle and the last byte of each written file."""
    images = [image for image, _ in groupby(images)]
    changes = [describe_change(before, after) for before, after in pairwise(images)]
    states = []
    for index, change in enumerate(changes):
        since = f"after {changes[index - 1]}, " if index else ""
        states.append(CrashState(f"killed {since}before {change}", images[index]))
        states += _cut_writes(images[index], images[index + 1 :])
    if changes:
        states.append(CrashState(f"killed after {changes[-1]}, at the save's end", images[-1], finished=True))
    return states


def _cut_writes(before: Image, later: list[Image]) -> list[CrashState]:
    states = []
    for name, entry in later[0].items():
        old = before.get(name)
        if old is None or old.inode != entry.inode or old.data == entry.data or entry.kind != "file":
            continue
        size = _final_size(entry.inode, later)
        for count in sorted({1, size // 2, size - 1}):
            cut = entry.data[:count] + old.data[count:]
            if 0 < count < len(entry.data) and cut not in (old.data, entry.data):
                point = f"killed while writing {name}, after {count} of its {size} bytes"
                states.append(CrashState(point, before | {name: replace(entry, data=cut)}, mid_write=True))
    return states


def _final_size(inode: int, images: list[Image]) -> int:
    size = 0
    for image in images:
        sizes = [len(entry.data) for entry in image.values() if entry.inode == inode]
        if not sizes:
            break
        size = sizes[0]
    return size
