"""Replays a plain run to find when a power cut would leave no checkpoint as new as one that is gone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainconform.audit.runs import Kind, Run
from trainconform.audit.saves import Written
from trainconform.audit.states import State
from trainconform.faults.durability import Disk


@dataclass(frozen=True)
class Exposure:
    index: int
    """The operation that destroys the old file."""
    old: Written
    new: Written
    risk: str
    durable: State
    """What a power cut just then is sure to leave."""


def exposures(run: Run, files: Sequence[Written]) -> Iterator[Exposure]:
    """`files` are those that a restart needs, of all saves in order."""
    disk, destroyed = Disk(), defaultdict(list)
    for each in files:
        destroyed[each.version.destroyed].append(each)
    for index, operation in enumerate(run.operations):
        if operation.call and not operation.error:
            disk.apply(operation.call)
        for old in destroyed.get(index, []):
            newer = [each for each in files[files.index(old) + 1 :] if each.family == old.family]
            # A rename over the old one is atomic, so only the data must be on disk first.
            replaced = operation.name if operation.kind == Kind.RENAME else ""
            risks = [_risk(disk, run, each, index, replaced) for each in newer]
            if newer and all(risks):
                state = run.state_after(index)
                durable = {
                    name: entry for name, entry in state.items() if not _risk_to(disk, run.root, name, "")
                }
                at = max([0, *(at for at, each in enumerate(newer) if each.version.born <= index)])
                yield Exposure(index, old, newer[at], risks[at], durable)


def risk_after(run: Run, written: Written, index: int) -> str:
    disk = Disk()
    for operation in run.operations[: index + 1]:
        if operation.call and not operation.error:
            disk.apply(operation.call)
    return _risk(disk, run, written, index, "")


def _risk(disk: Disk, run: Run, written: Written, index: int, replaced: str) -> str:
    if index < written.finished:
        return "was not whole yet" if written.version.born <= index else "did not exist yet"
    if written.version.destroyed is not None and written.version.destroyed <= index:
        return "was gone"
    return _risk_to(disk, run.root, written.version.name_at(index), replaced)


def _risk_to(disk: Disk, root: Path, name: str, replaced: str) -> str:
    if root / name in disk.unsynced_data:
        return "was not synced"
    steps = [step for step in (Path(name), *Path(name).parents) if str(step) != replaced]
    return (
        "was in a folder that was not synced"
        if any(root / step in disk.unsynced_names for step in steps)
        else ""
    )
