"""The files that each rank wrote in a save, and the ways in which one of them can be damaged."""

from collections.abc import Collection, Iterator
from difflib import SequenceMatcher

from trainconform.faults import damage
from trainconform.faults.content import changed_span
from trainconform.faults.history import History
from trainconform.faults.state import FolderState, files_under, with_content


def writers(history: History, first: int, last: int) -> dict[str, int]:
    """The files that these operations wrote, named as after the last, each with the rank that wrote it."""
    operations = history.operations[first : last + 1]
    writes = [each for each in operations if each.brings_content]
    ranks = {entry.node: each.rank for each in writes for entry in each.changes.values() if entry}
    files = files_under(history.state_after(last)).items()
    return {name: rank for name, entry in files if (rank := ranks.get(entry.node)) is not None}


def without_indexes(writers: dict[str, int], state: FolderState, tensor: bytes) -> dict[str, int]:
    """Leaves out rank 0's manifests and pointers.

    Those are its files but the largest, any like another rank's, and any with the bytes of that tensor.
    """
    firsts = [name for name, rank in writers.items() if rank == 0]
    kept = {earlier_twin(name, firsts) for name, rank in writers.items() if rank}
    kept |= {name for name in firsts if tensor in state[name].content.read()}
    kept.add(max(firsts, key=lambda name: state[name].size, default=None))
    return {name: rank for name, rank in writers.items() if rank or name in kept}


def earlier_twin(name: str, earlier: Collection[str]) -> str | None:
    """Of an earlier save's files, the one that had this file's role: its name differs least."""

    def likeness(other: str) -> tuple[bool, float]:
        has_same_base = other.rpartition("/")[2] == name.rpartition("/")[2]
        return has_same_base, SequenceMatcher(None, name, other).ratio()

    return max(sorted(earlier), key=likeness, default=None)


def damaged(state: FolderState, name: str, earlier: FolderState) -> Iterator[tuple[str, FolderState]]:
    """Each damage to that file, in words, with the state that it leaves. `earlier` has the save before."""
    content = state[name].content
    yield "is cut in half", damage.cut(state, name, content.size // 2)
    yield "is removed", damage.removed(state, name)
    twin = earlier_twin(name, files_under(earlier))
    if twin is None or not (span := changed_span(earlier[twin].content, content)):
        return
    yield f"is swapped for the earlier save's {twin}", with_content(state, name, earlier[twin].content)
    # What changes from save to save is tensor data. One of these is in the upper half of a float32.
    for offset in range(span[1], min(span[1] + 3, content.size), 2):
        yield f"has a bit of byte {offset:,} flipped", damage.flipped(state, name, offset, 0x40)
