"""Keeps an audit within its scratch space, and stops it before a disk fills."""

import gc
import shutil
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from trainconform.audit.checkpoints.layout import learn_layout
from trainconform.audit.checkpoints.saves import find_saves
from trainconform.audit.runs import STORE, CommandRun, Placement
from trainconform.errors import UsageError
from trainconform.faults.blocks import Block, BlockFolder
from trainconform.faults.history import TEMPORARY, History

BUDGET_CHECKPOINTS = 8
MIN_BUDGET = 128 << 20
# If a resume is inexact, the restarts after three of four saves write this much together with the
# uninterrupted run. Several clauses compare with them, so forgetting them would only add runs.
_INEXACT_FACTOR = 2.5


class ScratchSpace:
    """Use it only while no run is under way. Until `measure`, it knows of no need."""

    def __init__(self, scratch: Path, other_filesystem: Path | None) -> None:
        self._scratch, self._other = scratch, other_filesystem
        self._blocks = BlockFolder(scratch / STORE)
        self._checkpoint = self._recorded = 0
        self._per_run: dict[Path, int] = {}
        """The most that a run's own files take, on each filesystem."""
        self.releases: Callable[[Callable[[set[Block]], bool]], Iterable[None]] = lambda is_worth_it: ()
        """Each step forgets a run whose blocks are worth it."""
        self._baseline: set[str] = set()

    def measure(self, first: CommandRun) -> None:
        history, placement = first.history, first.spec.placement
        layout = learn_layout(first, first)
        saves, folder = find_saves(history, layout) if layout else [], _largest_size(history)
        self._checkpoint = max((sum(each.size for each in save.files) for save in saves), default=folder)
        # It may move a whole checkpoint through TMPDIR.
        temporary = min(_written_to_temporary(history), self._checkpoint)
        other = self._other or self._scratch
        self._per_run = {self._scratch: 0, other: 0}
        self._per_run[other if placement == Placement.OUTPUT else self._scratch] += folder
        self._per_run[other if placement == Placement.TEMPORARY else self._scratch] += temporary
        self._recorded = self._in_use()
        self._require(1, spare=self._checkpoint)

    def workers_that_fit(self) -> int:
        """How many runs at once stay within the budget, and within the free space if all they save is new."""
        counts = [(self._budget - self._recorded) // max(self._per_run[self._scratch], 1)]
        for folder, size in self._per_run.items():
            size += self._recorded if folder == self._scratch else 0
            counts += [shutil.disk_usage(folder).free // size] if size else []
        return max(1, min(counts, default=1))

    def keep_present_blocks(self) -> None:
        """They belong to the uninterrupted runs, so forgetting a restart does not free them."""
        self._baseline = {block.path for block in self._blocks.in_use()}
        self._recorded = self._in_use()

    def make_room(self, runs: int) -> None:
        """Call it before that many runs start."""
        # A run may save only new data.
        coming = runs * (self._per_run.get(self._scratch, 0) + self._recorded)
        available = self._in_use() + shutil.disk_usage(self._scratch).free
        allowed = min(max(self._budget - coming, int(_INEXACT_FACTOR * self._recorded)), available - coming)
        limit = max(allowed, self._recorded) + self._checkpoint // 2
        if self._checkpoint and self._in_use() > limit:
            gc.collect()  # a caught violation refers to its run in a cycle
            for _ in self.releases(self._is_worth_releasing):
                if self._in_use() <= limit:
                    break
        self._blocks.sweep()
        self._require(runs)

    def check(self, run: CommandRun) -> None:
        """A write that failed for want of space would pass for a fault in the command."""
        if not (name := run.history.out_of_space):
            return
        placement = Placement.TEMPORARY if name.startswith(TEMPORARY) else Placement.OUTPUT
        folder = (run.spec.placement == placement and self._other) or self._scratch
        # A first run that fails for this reason is tried again on one filesystem.
        if folder == self._scratch or self._per_run:
            raise self.full(f"the command wrote {name}", folder)

    def full(self, when: str, folder: Path | None = None) -> UsageError:
        folder = folder or self._scratch
        return UsageError(
            f"{self._name_of(folder)} filled up while {when}. An audit needs room for all that a run writes, "
            f"and for the run's folder besides; {self._advice(folder)}"
        )

    @property
    def _budget(self) -> int:
        return max(BUDGET_CHECKPOINTS * self._checkpoint, MIN_BUDGET)

    def _in_use(self) -> int:
        return sum(block.size for block in self._blocks.in_use())

    def _is_worth_releasing(self, blocks: set[Block]) -> bool:
        return sum(each.size for each in blocks if each.path not in self._baseline) > self._checkpoint // 16

    def _require(self, runs: int, spare: int = 0) -> None:
        for folder, size in self._per_run.items():
            held, more = (
                (self._in_use(), runs * size + spare) if folder == self._scratch else (0, runs * size)
            )
            if (free := shutil.disk_usage(folder).free) < more:
                advice = self._advice(folder) + (", or give a lower -n" if runs > 1 else "")
                raise UsageError(
                    f"not enough space: with a checkpoint of {_shown(self._checkpoint)}, the audit needs at "
                    f"least {_shown(held + more)} in {self._name_of(folder)}, which has "
                    f"{_shown(held + free)} free for it; {advice}"
                )

    def _name_of(self, folder: Path) -> str:
        return f"TMPDIR ({folder.parent})" if folder == self._scratch else str(folder)

    def _advice(self, folder: Path) -> str:
        return "set TMPDIR to a folder on a larger disk" if folder == self._scratch else f"enlarge {folder}"


def _largest_size(history: History) -> int:
    sizes = {entry.node: entry.size for entry in history.start.values()}
    names = Counter(entry.node for entry in history.start.values())
    largest = total = sum(sizes.values())
    for operation in history.operations:
        new = [entry for entry in operation.changes.values() if entry]
        names.subtract(entry.node for entry in operation.replaced.values())
        names.update(entry.node for entry in new)
        for entry in [*operation.replaced.values(), *new]:
            size = entry.size if names[entry.node] else 0
            total += size - sizes.get(entry.node, 0)
            sizes[entry.node] = size
        largest = max(largest, total)
    return largest


def _written_to_temporary(history: History) -> int:
    spans = (each.span for each in history.operations if each.span and each.name.startswith(TEMPORARY))
    return sum(stop - start for start, stop in spans)


def _shown(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 10 << 30 else f"{size / 2**20:,.1f} MiB"
