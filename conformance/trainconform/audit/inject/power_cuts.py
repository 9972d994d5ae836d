"""Chooses which power cuts to try, worst first."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import zip_longest

from trainconform.audit.checkpoints.completion import completions
from trainconform.audit.checkpoints.saves import Save
from trainconform.audit.inject.samples import sample
from trainconform.audit.record.baseline import Baseline
from trainconform.faults.history import Kind
from trainconform.faults.power_cuts import PowerCut, moments, power_cuts
from trainconform.faults.state import FolderState, key_of

_MAX_MOMENTS = 24


class Harm(IntEnum):
    """How a state differs from the one that a kill at that point leaves. The worst is first."""

    NO_CHECKPOINT = auto()
    """Neither the last save that the job has moved on from is whole, nor a later one."""
    LOST = auto()
    """A lasting file or folder is missing or damaged."""
    REVIVED = auto()
    """Something lasting is back that had been deleted."""
    SIDE_FILES = auto()
    """Logs and temporary files aside, a kill can leave the same."""


@dataclass(frozen=True, eq=False)
class Trial:
    cut: PowerCut
    harm: Harm
    finished: int
    """The number of the last save that the job had moved on from, or 0."""


class PowerCuts:
    """Those of the uninterrupted run that lose something. The folders in `given` are on disk."""

    def __init__(self, baseline: Baseline, given: Sequence[str], thorough: bool) -> None:
        self._history, self._layout, self._saves = baseline.history, baseline.layout, baseline.saves
        self._given, self._thorough = given, thorough
        self._ends = completions(self._history, self._saves)
        # --saves may have stopped the job while a thread was still syncing the last one.
        self._promised = self._ends[:-1] if baseline.recorded.is_cut else self._ends
        self._whole = [self._lasting_files(save) for save in self._saves]

    def during(self, save: Save) -> list[Trial]:
        found = moments(self._history, save.first, self._ends[save.number - 1])
        if len(found) > _MAX_MOMENTS and not self._thorough:
            found = self._sampled(found)
        return self.after(found)

    def at_the_end_of(self, save: Save) -> list[Trial]:
        return self.after([self._ends[save.number - 1]])

    def after(self, indices: Sequence[int]) -> list[Trial]:
        """The worst first, and among equals the latest and fullest, whose new files a restart may take."""
        killed = {index: self._lasting(self._history.state_after(index)) for index in indices}
        before = self._lasting(self._history.state_after(indices[0] - 1))
        known = set(map(key_of, [before, *killed.values()]))
        trials = []
        for cut in power_cuts(self._history, indices, self._given):
            if cut.loss:
                finished, left = sum(end <= cut.index for end in self._promised), self._lasting(cut.state)
                if finished and not any(each.items() <= left.items() for each in self._whole[finished - 1 :]):
                    harm = Harm.NO_CHECKPOINT
                elif key_of(left) in known:
                    harm = Harm.SIDE_FILES
                else:
                    harm = Harm.REVIVED if killed[cut.index].items() <= left.items() else Harm.LOST
                trials.append(Trial(cut, harm, finished))
        return sorted(trials, key=lambda each: (each.harm, -each.cut.index, -len(each.cut.state)))

    def choose(self, trials: list[Trial], harmful: int, others: int) -> list[Trial]:
        """Up to `harmful` of those that hurt the checkpoint, and `others` of the rest.

        States that differ only in logs and temporary files count as one, and each operation gets a turn.
        """
        if self._thorough:
            return trials
        distinct: dict[Hashable, Trial] = {}
        for each in trials:
            if each.harm < Harm.SIDE_FILES:
                distinct.setdefault((key_of(self._lasting(each.cut.state)), each.finished), each)
        by_harm = {harm: _in_turn([x for x in distinct.values() if x.harm == harm]) for harm in Harm}
        side_files = [each for each in trials if each.harm == Harm.SIDE_FILES]
        worst = _interleaved([by_harm[Harm.NO_CHECKPOINT], by_harm[Harm.LOST]])
        return worst[:harmful] + _interleaved([side_files, by_harm[Harm.REVIVED]])[:others]

    def _sampled(self, indices: list[int]) -> list[int]:
        """Of many like files only a few, evenly spaced. Renames and links come first."""
        operations, pattern = self._history.operations, self._layout.names.pattern
        kept: set[int] = set()
        for kind in {operations[at].kind for at in indices}:
            kept |= sample(
                [(at, pattern(operations[at].name), 0) for at in indices if operations[at].kind == kind]
            )
        publishing = sorted(
            at for at in kept if operations[at].kind in (Kind.RENAME, Kind.EXCHANGE, Kind.LINK)
        )
        chosen = _spaced(publishing, _MAX_MOMENTS // 2)
        chosen += _spaced(sorted(kept.difference(chosen)), _MAX_MOMENTS - len(chosen))
        return sorted({*chosen, indices[-1]})

    def _lasting_files(self, save: Save) -> FolderState:
        state = self._history.state_after(save.last)
        return {each.name: state[each.name] for each in save.needed(self._layout) if each.name in state}

    def _lasting(self, state: FolderState) -> FolderState:
        layout = self._layout
        families = (layout.permanent | layout.read | {layout.main}) - layout.logs
        return {name: entry for name, entry in state.items() if layout.names.family(name) in families}


def _in_turn(trials: list[Trial]) -> list[Trial]:
    by_index: dict[int, list[Trial]] = {}
    for each in trials:
        by_index.setdefault(each.cut.index, []).append(each)
    return _interleaved(list(by_index.values()))


def _interleaved(lists: list[list[Trial]]) -> list[Trial]:
    return [each for rank in zip_longest(*lists) for each in rank if each]


def _spaced(indices: list[int], count: int) -> list[int]:
    if len(indices) <= count:
        return indices
    return [indices[at * (len(indices) - 1) // (count - 1)] for at in range(count)]
