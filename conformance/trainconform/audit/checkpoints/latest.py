"""`{latest}`: the newest checkpoint in a folder, as a user who lists that folder would pick it."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePath

from trainconform.audit.checkpoints.layout import Layout, SavedFile
from trainconform.audit.checkpoints.names import NamePatterns
from trainconform.audit.checkpoints.saves import Save
from trainconform.faults.state import FolderState

_MAX_CANDIDATES = 3


@dataclass(frozen=True)
class Latest:
    names: NamePatterns
    pattern: str
    by_number: bool
    """Whether the names rise with each save. If not, the modification time decides."""

    def pick(self, state: FolderState) -> str:
        """It may be unfinished, since a listing does not show that. It is "" if there is none."""
        found = [name for name in state if self.names.pattern(name) == self.pattern]
        return max(
            found, key=lambda name: (self.by_number or state[name].mtime_ns, _natural(name)), default=""
        )


def candidates(layout: Layout, saves: list[Save]) -> list[Latest]:
    """What a user may mean by the checkpoint, likeliest first. Only a restart can tell."""
    lists = [[_name_in(save, each.family) for save in saves] for each in _by_preference(saves)]
    # The folders around the likeliest file in each save, innermost first.
    around = zip(*(PurePath(name).parents[:-1] for name in lists[0]), strict=False)
    folders = [[str(each) for each in level] for level in around]
    numbered = [names for names in folders if len(set(names)) > 1][-1:]
    # A save that makes a folder of several files is that folder.
    is_a_folder = (
        numbered and sum(each.name.startswith(f"{numbered[0][-1]}/") for each in saves[-1].files) > 1
    )
    ordered = [*numbered, *lists] if is_a_folder else [lists[0], *numbered, *folders[:1], *lists[1:]]
    unique = {layout.names.pattern(names[-1]): names for names in ordered}
    found = [Latest(layout.names, pattern, _is_rising(names)) for pattern, names in unique.items()]
    return found[:_MAX_CANDIDATES]


def _by_preference(saves: list[Save]) -> list[SavedFile]:
    """The files that every save makes. A user goes by their names, so this does too."""
    counts, main = Counter(each.family for save in saves for each in save.files), saves[-1].main
    whole = [
        each
        for each in saves[-1].files
        if counts[each.family] >= len(saves) and (each.version.is_link or 2 * each.size >= main.size)
    ]

    def rank(file: SavedFile) -> tuple[bool, ...]:
        name = PurePath(file.name).name.lower()
        return "best" in name, not re.search("last|latest", name), file is not main

    return sorted(whole or [main], key=rank)


def _name_in(save: Save, family: str) -> str:
    return next((each.name for each in save.files if each.family == family), save.main.name)


def _is_rising(names: list[str]) -> bool:
    # A name that leads with a score, such as an accuracy, rises only by chance.
    leads_with_score = any(re.match(r"\D*\d+\.\d", PurePath(name).name) for name in names)
    return not leads_with_score and all(_natural(old) < _natural(new) for old, new in pairwise(names))


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)]
