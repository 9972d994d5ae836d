"""Chooses the ranks to hold back or kill in a save, and tells which of the states that follow are new."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import replace

from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.checkpoints.shards import rank_of, shards_of
from trainconform.audit.record.baseline import Baseline
from trainconform.audit.runs import SlowRank
from trainconform.faults.history import Kind
from trainconform.faults.state import FolderState
from trainconform.faults.write_faults import Trigger

_RANDOM_TOKEN = re.compile(r"\b(?=\d*[a-f])[0-9a-f]{8,}\b")


def some_of(ranks: list[int], thorough: bool) -> list[int]:
    """The first and the last often have a job of their own. The second stands for the rest."""
    return ranks if thorough else sorted({*ranks[:2], *ranks[-1:]})


def rank_faults(baseline: Baseline, save: Save, thorough: bool) -> Iterator[SlowRank]:
    """Each rank that takes part in the save is slow in turn. Then each rank is killed alone."""
    history, layout = baseline.history, baseline.layout
    shards = shards_of(save, history, layout)
    slow = {rank: each for rank in baseline.ranks if (each := _slow(baseline, save, rank))}
    yield from (slow[rank] for rank in some_of(list(slow), thorough))
    for victim in some_of(baseline.ranks, thorough):
        # A rank that writes nothing dies while another one writes.
        if (writer := victim if victim in shards else next(iter(shards), None)) in slow:
            assert writer is not None
            files = [each for each in save.files if rank_of(each, history) == writer and thorough]
            names = [
                each.version.names[0][1] for each in (shards[writer], *files) if not each.version.is_link
            ]
            for pattern in dict.fromkeys(map(layout.names.pattern, names)):
                yield replace(slow[writer], victim=victim, kill_at=pattern)


def _slow(baseline: Baseline, save: Save, rank: int) -> SlowRank | None:
    history, layout, previous = baseline.history, baseline.layout, baseline.saves[save.number - 2]
    operations, pattern = history.operations, layout.names.pattern
    in_saves = [
        at
        for at, each in enumerate(operations[: save.last + 1])
        if each.changes and layout.names.family(each.name) not in layout.logs
    ]
    # A quick rank may begin this save before a slow one has finished the last.
    starts = [each.version.first_op for each in save.files if rank_of(each, history) == rank]
    start = min([previous.last + 1, *starts])
    own = [at for at in in_saves if operations[at].rank == rank and operations[at].kind != Kind.MKDIR]
    if not own or own[-1] < start:
        return None
    before = max((at for at in own if at < start and operations[at].kind != Kind.REMOVE), default=start - 1)
    patterns = frozenset(pattern(operations[at].name) for at in in_saves if at >= min(start, save.first))
    return SlowRank(
        rank, Trigger.at(history, before, pattern), Trigger.at(history, own[-1], pattern), patterns
    )


class StateKeys:
    """Two runs' states get one key if they differ only as uninterrupted runs do, as by a timestamp."""

    def __init__(self, baseline: Baseline) -> None:
        self._layout = layout = baseline.layout
        known = {each.version.content for each in layout.saved_files(baseline.first.history)}
        self._varying = {
            layout.names.pattern(name)
            for each in layout.saved_files(baseline.history)
            if each.version.content not in known
            for _, name in each.version.names
        }

    def varies(self, name: str) -> bool:
        return self._layout.names.pattern(name) in self._varying

    def of(self, state: FolderState) -> Hashable:
        names = self._layout.names
        return frozenset(
            (_RANDOM_TOKEN.sub("#", name), entry.size if self.varies(name) else entry.content)
            for name, entry in state.items()
            if names.family(name) not in self._layout.logs
        )
