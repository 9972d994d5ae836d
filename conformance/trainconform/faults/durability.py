"""Replays a trace to find what a power cut could still lose at the moment when the old snapshot goes."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from trainconform.faults import strace
from trainconform.faults.strace import Call


@dataclass
class Disk:
    """What the traced calls have made, and how much of it is only in memory."""

    made: set[Path] = field(default_factory=set)
    unsynced_data: set[Path] = field(default_factory=set)
    unsynced_names: set[Path] = field(default_factory=set)
    """Paths whose entry in their folder is not synced."""
    write_through: set[Path] = field(default_factory=set)

    def apply(self, call: Call) -> None:
        if call.name in ("sync", "syncfs"):
            self.unsynced_data.clear()
            self.unsynced_names.clear()
        elif call.paths:
            self._apply_to(call.paths[-1], call)

    def _apply_to(self, path: Path, call: Call) -> None:
        if call.name in strace.SYNCS:
            self.unsynced_data.discard(path)
            self.unsynced_names -= {name for name in self.unsynced_names if name.parent == path}
        elif call.name in strace.WRITES + strace.COPIES:
            if path not in self.write_through:
                self.unsynced_data.add(path)
        elif call.name in strace.RENAMES + strace.LINKS:
            for paths in (self.made, self.unsynced_data, self.unsynced_names, self.write_through):
                moved = {each for each in paths if each.is_relative_to(call.paths[0])}
                paths -= {path, *(moved if call.name in strace.RENAMES else ())}
                paths |= {path / each.relative_to(call.paths[0]) for each in moved}
            self._name(path)
        elif call.name in strace.MKDIRS or (call.opens_to_write and path not in self.made):
            self._name(path)
            if re.search(r"O_D?SYNC", call.arguments):
                self.write_through.add(path)

    def _name(self, path: Path) -> None:
        self.made.add(path)
        self.unsynced_names.add(path)

    def at_risk(self, path: Path) -> str:
        if path not in self.made:
            return "did not exist yet"
        if path in self.unsynced_data:
            return "was not synced"
        return "was in a folder that was not synced" if path in self.unsynced_names else ""


def risks_at_deletion(
    calls: list[Call], old: Collection[Path], new: Collection[Path]
) -> tuple[Path, dict[Path, str]] | None:
    """The first of the `old` paths to be destroyed, and what was amiss with the `new` ones just then."""
    disk = Disk()
    for call in calls:
        if call.failed:
            continue
        destroyed = _destroyed_by(call)
        victim = next((path for path in destroyed if path in old), None)
        if victim is None:
            disk.apply(call)
            continue
        if call.name in strace.RENAMES and victim == call.paths[-1]:
            # A rename over the old one is atomic, so only the data must be on disk first.
            disk.apply(call)
            disk.unsynced_names.discard(victim)
        return victim, {path: disk.at_risk(path) for path in new if disk.at_risk(path)}
    return None


def _destroyed_by(call: Call) -> tuple[Path, ...]:
    if call.name in strace.REMOVALS + strace.RENAMES:
        return call.paths
    emptied = call.opens_to_write and (call.name == "creat" or "O_TRUNC" in call.arguments)
    return call.paths[-1:] if emptied or call.name in strace.WRITES + strace.COPIES else ()
