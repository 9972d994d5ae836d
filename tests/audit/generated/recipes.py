"""A recipe says how a script saves and resumes. A seed gives one."""

import random
from dataclasses import asdict, dataclass
from itertools import count

DEFAULT_COUNT = 36
# Each feature's values, with their weights. Sound ones weigh more, so that a fault often stands alone.
FEATURES = {
    "layout": {"file": 2, "folder": 1},
    "format": {"packed": 1, "pickle": 1},
    "checksum": {"crc": 3, "none": 1},
    "write": dict.fromkeys(
        ["once", "chunks", "pwrite", "mmap", "mmap_msync", "tmpfile", "o_sync", "rwf_dsync"], 1
    )
    | {"mmap": 2},
    "publish": {
        "replace": 4,
        "direct": 2,
        "replace_each": 1,
        "move_from_tmp": 1,
        "copyfile": 1,
        "in_place": 2,
        "delete_then_rename": 2,
        "backup": 3,
        "exchange": 4,
    },
    "rotate": {
        "one_slot": 10,
        "keep_one": 2,
        "keep_two": 2,
        "oldest_first": 1,
        "delete_first": 1,
        "keep_all": 1,
    },
    "find": {
        "name": 6,
        "marker": 2,
        "symlink": 2,
        "hardlink": 2,
        "pointer": 2,
        "symlink_made_anew": 1,
        "pointer_in_place": 1,
    },
    "home": {"out": 2, "subfolder": 2, "linked_folder": 1},
    "sync": {
        "all": 8,
        "syncfs": 2,
        "none": 1,
        "files": 2,
        "folders": 2,
        "not_home": 2,
        "not_homes_parent": 2,
        "before_last_store": 4,
        "syncfs_elsewhere": 1,
    },
    "saver": {"main": 3, "thread": 1, "child": 1},
    "errors": {"raised": 4, "logged": 2, "swallowed": 1},
    "unreadable": {"refuse": 1, "fall_back": 1},
    "forgets": {"nothing": 20, "rng": 3, "step": 1, "everything": 1},
}
# These are drawn last, so that a seed keeps its other features.
EXTRAS = {
    "prunes": {"listed": 4, "own": 1},
    "log": {"none": 3, "trimmed": 3, "appended": 1, "wiped": 1},
    "sigterm": {"fatal": 5, "stops": 2, "ignored": 1},
}


@dataclass(frozen=True)
class Recipe:
    """`parts.py` has the code for each value. The home is the folder that holds the checkpoints."""

    layout: str
    format: str
    checksum: str
    write: str
    publish: str
    rotate: str
    find: str
    home: str
    sync: str
    saver: str
    errors: str
    unreadable: str
    forgets: str
    prunes: str = "listed"
    log: str = "none"
    sigterm: str = "fatal"

    def __str__(self):
        return " ".join(f"{feature}={value}" for feature, value in asdict(self).items())

    @property
    def has_one_slot(self):
        return self.rotate == "one_slot"

    @property
    def is_copied(self):
        """TMPDIR is on another filesystem, so a move from there is a copy."""
        return self.publish in ("move_from_tmp", "copyfile")

    def makes_sense(self):
        is_file = self.layout == "file"
        needs_one_slot = self.publish in ("in_place", "delete_then_rename", "backup", "exchange")
        return not (
            (needs_one_slot and not self.has_one_slot)
            or (self.has_one_slot and self.find != "name")
            or (self.has_one_slot and not is_file and self.publish == "replace")
            or (is_file and (self.publish == "replace_each" or self.sync == "not_home"))
            or (not is_file and (self.is_copied or self.find == "hardlink"))
            or (self.write == "tmpfile" and (self.is_copied or self.publish == "in_place"))
            or (self.sync == "before_last_store" and (self.write != "mmap" or self.is_copied))
            or (self.sync == "not_homes_parent" and self.home == "out")
        )


def recipe_of(seed):
    chance = random.Random(seed)
    while True:
        if Recipe(**(drawn := _draw(chance, FEATURES))).makes_sense():
            return Recipe(**drawn, **_draw(chance, EXTRAS))


def _draw(chance, features):
    return {name: chance.choices([*values], [*values.values()])[0] for name, values in features.items()}


def covering_seeds(how_many, traits_of):
    """Seeds from 0 up, led by a few that have between them every trait of the first 300."""
    traits = {seed: traits_of(recipe_of(seed)) for seed in range(300)}
    missing, chosen = set().union(*traits.values()), []
    while missing:
        chosen.append(max(traits, key=lambda seed: len(traits[seed] & missing)))
        missing -= traits[chosen[-1]]
    others = (seed for seed in count() if seed not in chosen)
    return (chosen + [next(others) for _ in range(how_many - len(chosen))])[:how_many]
