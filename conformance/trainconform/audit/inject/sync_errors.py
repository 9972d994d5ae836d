"""Chooses which syncs of a save to fail.

strace fails the nth call of *each* thread. So the fault goes into a restart, where even a new thread's first
call has an older checkpoint behind it, and into a save whose calls share their numbers with few others.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from trainconform.audit.checkpoints.completion import completions
from trainconform.audit.checkpoints.layout import Layout
from trainconform.audit.checkpoints.saves import Save, find_saves
from trainconform.audit.inject.injector import Injector
from trainconform.audit.runs import CommandRun
from trainconform.faults.history import History, Kind, Operation
from trainconform.faults.write_faults import FailedInEachThread, can_fail_to_sync


@dataclass(frozen=True)
class Failure:
    fault: FailedInEachThread
    patterns: list[str]
    """For each of the save's calls that it fails, the pattern of the file."""
    is_clear: bool
    """No later save has a call of that number on another kind of file."""


@dataclass(frozen=True)
class SyncFailures:
    save: Save
    control: CommandRun
    """The restart to make again with each fault."""
    failures: list[Failure]
    """One for each kind of file comes first."""
    total: int
    """The save's calls, with those that no fault can reach."""

    @property
    def doubtful(self) -> int:
        return self.total - sum(len(each.patterns) for each in self.failures if each.is_clear)


def syncs_in(history: History, layout: Layout, saves: list[Save]) -> list[list[int]]:
    """For each save, those that can fail, without those of logs."""

    def counts(operation: Operation) -> bool:
        return can_fail_to_sync(operation) and layout.names.family(operation.name) not in layout.logs

    return [
        [at for at in range(save.first, last + 1) if counts(history.operations[at])]
        for save, last in zip(saves, completions(history, saves), strict=True)
    ]


def sync_failures(injector: Injector, save: Save) -> SyncFailures | None:
    """In that save, or in a later one where more calls can be singled out. None if no restart syncs."""
    found = []
    for each in _candidates(injector, save):
        found.append(each)
        if not each.doubtful:
            break
    return min(found, key=lambda each: each.doubtful / each.total, default=None)


def _candidates(injector: Injector, save: Save) -> Iterator[SyncFailures]:
    saves = injector.baseline.saves
    if save.number > 2:
        # As a restart's second save, since in its first a job may not yet delete what it has not written.
        yield from (each for each in _in_restart(injector, saves[save.number - 2]) if each.save is save)
    yield from _in_restart(injector, save)
    if not (save is saves[-1] or injector.baseline.recorded.is_cut):
        yield from _in_restart(injector, saves[-1])


def _in_restart(injector: Injector, first: Save) -> Iterator[SyncFailures]:
    """The first two saves of the restart that makes `first`."""
    layout, control = injector.baseline.layout, injector.restart_before(first)
    made = find_saves(control.history, layout) if control.status == 0 else []
    by_save, following = syncs_in(control.history, layout, made), injector.baseline.saves[first.number - 1 :]
    calls = [control.history.operations[at].call for syncs in by_save[:2] for at in syncs]
    # Its second save will do only if the first is sure to be over by then.
    is_serial = len(made) == len(following) and len({call.thread for call in calls if call}) == 1
    for each, syncs in zip(following[: 1 + is_serial], by_save, strict=False):
        if syncs:
            yield SyncFailures(each, control, _failures(control.history, layout, syncs), len(syncs))


def _failures(history: History, layout: Layout, syncs: list[int]) -> list[Failure]:
    by_number, wanted = defaultdict(list), set(syncs)
    for index, operation in enumerate(history.operations):
        if operation.kind == Kind.SYNC and operation.call:
            by_number[operation.call.name, operation.call.ordinal].append(index)
    operations = [history.operations[at] for at in syncs]
    first: list[Failure] = []
    others: list[Failure] = []
    for indices in by_number.values():
        if indices[0] in wanted:
            patterns = {at: layout.names.pattern(history.operations[at].name) for at in indices}
            own = [patterns[at] for at in indices if at in wanted]
            fault = FailedInEachThread.at(
                history, history.operations[indices[0]], operations, layout.names.pattern
            )
            is_new = not set(own) <= {pattern for each in first for pattern in each.patterns}
            (first if is_new else others).append(Failure(fault, own, set(patterns.values()) <= set(own)))
    # The last calls commit the save.
    return [*first[:1], *first[:0:-1], *others[::-1]]
