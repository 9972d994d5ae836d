"""Picks a few of a save's many like files to stand for the rest, so that more files need no more runs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import PurePosixPath

from trainconform.audit.checkpoints.saves import MAX_POINTER_BYTES

_MAX_OF_A_PATTERN = 8
_MAX_OF_A_SUFFIX = 24
_Item = tuple[int, str, Hashable]


def size_class(size: int) -> int:
    """Empty, a pointer, or else within a factor of 16."""
    return min(size, 1) if size <= MAX_POINTER_BYTES else (size.bit_length() + 3) // 4


def sample(items: Sequence[_Item]) -> set[int]:
    """Each item is an operation's index, its file's name pattern, and how the save handles that file.

    Among many files with one pattern, or else with one suffix, it keeps the first, the middle and the last
    of those that are handled alike. So a file that differs in name, size or handling is always kept.
    """
    kept: set[int] = set()
    by_pattern = _grouped(items, lambda item: item[1])
    crowds = [group for group in by_pattern if len(group) > _MAX_OF_A_PATTERN]
    others = sorted(
        (item for group in by_pattern if len(group) <= _MAX_OF_A_PATTERN for item in group),
        key=lambda item: item[0],
    )
    for group in _grouped(others, lambda item: (item[1].count("/"), PurePosixPath(item[1]).suffix)):
        if len(group) > _MAX_OF_A_SUFFIX:
            crowds.append(group)
        else:
            kept.update(index for index, _, _ in group)
    for crowd in crowds:
        for alike in _grouped(crowd, lambda item: item[2]):
            kept.update(alike[at][0] for at in (0, len(alike) // 2, -1))
    return kept


def _grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
