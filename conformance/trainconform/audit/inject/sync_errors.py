"""Chooses which syncs of a save to fail.

strace fails the nth call of *each* thread. So the fault goes into a restart, where even a new thread's first
call has an older checkpoint behind it, and into a save whose calls share their numbers with few others.

But a job may delete only what it has saved since its start, which its first save does not show. Where no
number reaches the second save, that one's syncs are intercepted instead.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trainconform.audit.checkpoints.completion import completions
from trainconform.audit.checkpoints.layout import Layout
from trainconform.audit.checkpoints.saves import Save, find_saves
from trainconform.audit.inject.injector import Injector
from trainconform.audit.runs import CommandRun
from trainconform.faults import seccomp
from trainconform.faults.history import History, Kind, Operation
from trainconform.faults.write_faults import (
    FailedInEachThread,
    InjectedError,
    InterceptedSync,
    can_fail_to_sync,
)

_COMMITS = (Kind.CREATE, Kind.RENAME, Kind.EXCHANGE, Kind.LINK, Kind.SYNC)


@dataclass(frozen=True)
class Failure:
    sync: Operation
    patterns: list[str]
    """For each of the save's calls that it fails, the pattern of the file."""
    is_clear: bool
    """No later save has a call of that number on another kind of file."""


@dataclass(frozen=True)
class SyncFailures:
    save: Save
    control: CommandRun
    """The restart to make again with each fault."""
    syncs: list[int]
    """The save's calls in `control`, with those that no fault can reach."""
    failures: list[Failure]
    """One for each kind of file comes first."""
    earlier: int | None
    """If the save is the restart's second, the last operation of its first."""
    is_intercepted: bool = False
    untried: str = ""
    """What the job's saves do and this one does not, if anything."""

    @property
    def doubtful(self) -> int:
        return len(self.syncs) - sum(len(each.patterns) for each in self.failures if each.is_clear)

    def fault_for(self, failure: Failure, layout: Layout) -> InjectedError:
        history, pattern = self.control.history, layout.names.pattern
        if self.is_intercepted:
            return InterceptedSync.at(history, failure.sync, pattern)
        return FailedInEachThread.at(
            history, failure.sync, [history.operations[at] for at in self.syncs], pattern
        )

    def overtakes(self, before: list[Operation], layout: Layout) -> bool:
        """Whether the restart's first save was unfinished after those operations of a run with a fault."""

        def steps(operations: list[Operation]) -> Counter[tuple[int | None, Kind, str]]:
            return Counter(
                (each.rank, each.kind, layout.names.pattern(each.name))
                for each in operations
                if each.kind in _COMMITS
                and not each.error
                and layout.names.family(each.name) not in layout.logs
            )

        return self.earlier is not None and bool(
            steps(self.control.history.operations[: self.earlier + 1]) - steps(before)
        )


def syncs_in(history: History, layout: Layout, saves: list[Save]) -> list[list[int]]:
    """For each save, those that can fail, without those of logs."""
    return [
        [at for at in range(save.first, last + 1) if _is_of_a_save(history.operations[at], layout)]
        for save, last in zip(saves, completions(history, saves), strict=True)
    ]


def _is_of_a_save(operation: Operation, layout: Layout) -> bool:
    return can_fail_to_sync(operation) and layout.names.family(operation.name) not in layout.logs


def sync_failures(injector: Injector, save: Save) -> SyncFailures | None:
    """In that save, or in a later one where more calls can be singled out. None if no restart syncs."""
    found = []
    for each in _candidates(injector, save):
        found.append(each)
        if not each.doubtful:
            break
    chosen = min(found, key=lambda each: each.doubtful / len(each.syncs), default=None)
    if chosen is None or chosen.earlier is not None or not (name := _spared(injector, chosen)):
        return chosen
    why = seccomp.why_unavailable()
    return (None if why else _in_second_save(injector, chosen.save)) or replace(
        chosen,
        untried=f"a restart's first save keeps {name} for longer than an uninterrupted run does, "
        f"and no fsync could be failed in its second: {why or 'the restart makes other saves'}",
    )


def _spared(injector: Injector, chosen: SyncFailures) -> str:
    """A file of the old checkpoint that a restart's first save keeps for longer than usual."""
    baseline, save = injector.baseline, chosen.save
    history, layout, previous = baseline.history, baseline.layout, baseline.saves[save.number - 2]
    last = completions(history, baseline.saves)[save.number - 1]
    usual = _syncs_after_loss(history.operations[previous.last + 1 : last + 1], layout)
    history = chosen.control.history
    last = completions(history, find_saves(history, layout))[0]
    restarted = _syncs_after_loss(history.operations[: last + 1], layout)
    names = (each.name for each in previous.needed(layout))
    return next((name for name in names if restarted.get(name, -1) < usual.get(name, -1)), "")


def _syncs_after_loss(operations: list[Operation], layout: Layout) -> dict[str, int]:
    """For each name that is deleted or overwritten, how many syncs that rank makes afterwards."""
    later: Counter[int | None] = Counter()
    found: dict[str, int] = {}
    for operation in reversed(operations):
        found |= dict.fromkeys(operation.replaced, later[operation.rank])
        later[operation.rank] += _is_of_a_save(operation, layout)
    return found


def _in_second_save(injector: Injector, save: Save) -> SyncFailures | None:
    """That save, in the run that begins with the one before."""
    baseline, layout = injector.baseline, injector.baseline.layout
    control = (
        injector.restart_before(baseline.saves[save.number - 2]) if save.number > 2 else baseline.recorded
    )
    if control.spec.warm or control is baseline.recorded:
        spec = control.spec if save.number > 2 else baseline.spec
        control = injector.run(replace(spec, warm=None, what="a restart in a new process"))
    history = control.history
    made = find_saves(history, layout) if control.status == 0 else []
    if not _are_the_rest(injector, made, baseline.saves[save.number - 2]):
        return None
    if not (syncs := syncs_in(history, layout, made)[1]):
        return None
    failures = [
        Failure(history.operations[at], [layout.names.pattern(history.operations[at].name)], True)
        for at in syncs
    ]
    return SyncFailures(save, control, syncs, _in_order(failures), _end_of_first(history, made), True)


def _end_of_first(history: History, made: list[Save]) -> int:
    """With the syncs of its files that overlap the next save. A folder's may just as well be that one's."""
    files = {each.version.node for each in made[0].files}
    late = range(made[0].last, completions(history, made)[0] + 1)
    return max((at for at in late if history.operations[at].node in files), default=made[0].last)


def _are_the_rest(injector: Injector, made: list[Save], first: Save) -> bool:
    """Whether a restart has made `first` and the saves after it, and no other."""
    return len(made) == len(injector.baseline.saves[first.number - 1 :])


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
    is_serial = _are_the_rest(injector, made, first) and len({call.thread for call in calls if call}) == 1
    for each, syncs in zip(following[: 1 + is_serial], by_save, strict=False):
        if syncs:
            earlier = None if each is first else _end_of_first(control.history, made)
            yield SyncFailures(each, control, syncs, _by_number(control.history, layout, syncs), earlier)


def _by_number(history: History, layout: Layout, syncs: list[int]) -> list[Failure]:
    by_number, wanted = defaultdict(list), set(syncs)
    for index, operation in enumerate(history.operations):
        if operation.kind == Kind.SYNC and operation.call:
            by_number[operation.call.name, operation.call.ordinal].append(index)
    failures = []
    for indices in by_number.values():
        if indices[0] in wanted:
            patterns = {at: layout.names.pattern(history.operations[at].name) for at in indices}
            own = [patterns[at] for at in indices if at in wanted]
            failures.append(Failure(history.operations[indices[0]], own, set(patterns.values()) <= set(own)))
    return _in_order(failures)


def _in_order(failures: list[Failure]) -> list[Failure]:
    first: list[Failure] = []
    others: list[Failure] = []
    for failure in failures:
        is_new = not set(failure.patterns) <= {pattern for each in first for pattern in each.patterns}
        (first if is_new else others).append(failure)
    # The last calls commit the save.
    return [*first[:1], *first[:0:-1], *others[::-1]]
