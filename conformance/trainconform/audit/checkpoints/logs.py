"""Finds the logs of an uninterrupted run, and the rows that a restart has lost or repeated."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise, permutations

from trainconform.audit.checkpoints import tensorboard
from trainconform.audit.checkpoints.layout import Layout
from trainconform.audit.checkpoints.rows import Row, can_read, read_rows
from trainconform.audit.checkpoints.saves import Save
from trainconform.faults.history import History
from trainconform.faults.state import FolderState

_Columns = tuple[int, ...]
_MAX_PAIRED_COLUMNS = 8
_LEAST_LIKENESS = 0.8


@dataclass
class Series:
    """The rows of one shape in the uninterrupted run, such as those of the training loss."""

    rows: list[Row]
    counters: list[_Columns]
    """Each of these tells the rows apart. It is `[()]` if nothing does, so that rows can only be counted."""

    def fitted_to(self, actual: list[Row]) -> "Series":
        """With only the counter that fits best. One of seconds or samples may start again at each launch."""

        def misfit(columns: _Columns) -> tuple[int, int]:
            ours, theirs = _keys(self.rows, columns), _keys(actual, columns)
            return (ours - theirs).total() + (theirs - ours).total(), len(theirs)

        return Series(self.rows, [min(self.counters, key=misfit)])

    def up_to(self, actual: list[Row]) -> "Series":
        """Without the rows after the last one of `actual`."""
        keys = _keys(actual, self.counters[0])
        last = max((at for at, row in enumerate(self.rows) if self.key(row) in keys), default=-1)
        return Series(self.rows[: last + 1], self.counters)

    def compare(self, actual: list[Row]) -> tuple[list[Row], list[Row]]:
        """The rows that are lost, and those that are repeated."""
        expected = _keys(self.rows, self.counters[0])
        known = [row for row in actual if self.key(row) in expected]
        return self.without(self.rows, actual), self.without(known, self.rows)

    def key(self, row: Row) -> tuple[str, ...]:
        return tuple(row.numbers[at] for at in self.counters[0])

    def without(self, rows: list[Row], others: list[Row]) -> list[Row]:
        """`rows`, less one for each of `others` with the same counters. An equal row is taken first."""
        left, same, remaining = _keys(others, self.counters[0]), Counter(others), []
        for row in rows:
            if same[row]:
                same[row] -= 1
                left[self.key(row)] -= 1
            else:
                remaining.append(row)
        found = []
        for row in reversed(remaining):
            left[self.key(row)] -= 1
            if left[self.key(row)] < 0:
                found.append(row)
        return found[::-1]


@dataclass
class Log:
    """The files with one pattern, such as a file for each rank or launch."""

    pattern: str
    names: list[str]
    header: str
    is_buffered: bool
    """No save saw only some of its rows, so a banner cannot be told from them by when it was written."""
    series: dict[str, Series] = field(default_factory=dict)
    """By shape. Empty if the rows differ between uninterrupted runs."""
    shapes: frozenset[str] = frozenset()
    """Those of all its lines."""

    def by_series(self, state: FolderState, names: Iterable[str]) -> dict[str, list[Row]]:
        """A new shape may be a row in other units, as when a slow first step gives s/it for it/s."""

        def usual(shape: str) -> str:
            alike = (
                each
                for each in self.series
                if each.count("#") == shape.count("#")
                and SequenceMatcher(None, each, shape).ratio() > _LEAST_LIKENESS
            )
            return shape if shape in self.shapes else next(alike, shape)

        rows = self.rows_in(state, names)
        shapes = {shape: usual(shape) for shape in {row.shape for row in rows}}
        return by_shape(Row(shapes[row.shape], row.numbers, row.text) for row in rows)

    def rows_in(self, state: FolderState, names: Iterable[str]) -> list[Row]:
        rows: list[Row] = []
        for name in sorted(names, key=lambda each: (state[each].mtime_ns, each)):
            if state[name].kind == "file" and can_read(content := state[name].content):
                if (step := tensorboard.purge_step(content.read())) is not None:
                    rows = [row for row in rows if int(row.numbers[-1]) < step]
                rows += read_rows(content, self.header)
        return rows


def by_shape(rows: Iterable[Row]) -> dict[str, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row.shape].append(row)
    return found


def completed(save: Save) -> int:
    """The operation that finishes its last file. Rows may follow, and then its rotation and syncs."""
    return max(each.finished for each in save.files if each is save.main or not each.version.base.size)


def growing_files(history: History, layout: Layout, saves: list[Save]) -> dict[str, list[FolderState]]:
    """For each file but the checkpoint that grows from save to save, the folder after each save."""
    ends = {completed(save) for save in saves}
    states = [dict(state) for index, _, state in history.replay() if index in ends]
    found = {}
    for name, last in history.end.items():
        sizes = [state[name].size for state in states if name in state]
        is_checkpoint = layout.names.family(name) == layout.main
        if last.kind == "file" and len(sizes) > 1 and sizes[0] < last.size and not is_checkpoint:
            found[name] = [state for state in states if name in state]
    return found


def find_logs(history: History, other: History, layout: Layout, saves: list[Save]) -> Iterator[Log]:
    """`other` is a second uninterrupted run, which shows which numbers are times."""
    growing, end, pattern = growing_files(history, layout, saves), history.end, layout.names.pattern
    groups = defaultdict(list)
    for name in sorted(growing):
        if can_read(end[name].content):
            groups[pattern(name)].append(name)
    for key, names in groups.items():
        header = end[names[0]].content.read(1 << 16).decode("utf-8-sig", errors="replace").splitlines()[0]
        log = Log(key, names, header, is_buffered=False)
        shapes = _shapes_of_rows(log, end, growing)
        # A restart is held to all the files of this pattern, so the uninterrupted runs must be too.
        ours, theirs = (
            by_shape(log.rows_in(state, (name for name in state if pattern(name) == key)))
            for state in (end, other.end)
        )
        log.shapes = frozenset(ours)
        steady = [shape for shape in shapes if len(ours[shape]) == len(theirs[shape])]
        # Beside rows of measurements, a line such as "saved step 6" is a message.
        measured = [shape for shape in steady if _has_measurements(ours[shape], theirs[shape])]
        for shape in measured or steady:
            one_file = shapes[shape]
            log.series[shape] = Series(ours[shape], _counters(one_file, _steady(ours[shape], theirs[shape])))
        if shapes:
            yield log


def _shapes_of_rows(
    log: Log, end: FolderState, growing: dict[str, list[FolderState]]
) -> dict[str, list[Row]]:
    """The shapes that recur as training goes on, each with its rows in one file."""
    found: dict[str, list[Row]] = {}
    for name in log.names:
        final = by_shape(log.rows_in(end, [name]))
        recurring = {shape: rows for shape, rows in final.items() if len(set(rows)) > 1}
        states = growing[name]
        sampled = [by_shape(log.rows_in(states[at], [name])) for at in {0, len(states) // 2, len(states) - 2}]
        # A file that drops rows, like a list of the checkpoints that are kept, is no history.
        spread = {
            shape: rows
            for shape, rows in recurring.items()
            if any(0 < len(each[shape]) < len(rows) for each in sampled)
            and all(each[shape][:-1] == rows[: len(each[shape])][:-1] for each in sampled)
            and all(each[shape][0] == rows[0] for each in sampled if each[shape])
        }
        is_kept_open = states[0][name].node == end[name].node
        if not spread and is_kept_open:
            log.is_buffered = True
            spread = {shape: rows for shape, rows in recurring.items() if not any(x[shape] for x in sampled)}
        found = spread | found
    return found


def _keys(rows: Iterable[Row], columns: _Columns) -> Counter[tuple[str, ...]]:
    return Counter(tuple(row.numbers[at] for at in columns) for row in rows)


def _steady(ours: list[Row], theirs: list[Row]) -> list[int]:
    """The columns that change from row to row, and not from run to run."""
    columns = ((at, _keys(ours, (at,))) for at in range(len(ours[0].numbers)))
    return [at for at, values in columns if len(values) > 1 and values == _keys(theirs, (at,))]


def _has_measurements(ours: list[Row], theirs: list[Row]) -> bool:
    return any(not float(row.numbers[at]).is_integer() for at in _steady(ours, theirs) for row in ours)


def _counters(rows: list[Row], steady: list[int]) -> list[_Columns]:
    """A step if there is one, or else an epoch and a batch, or else an epoch."""
    columns = {at: [float(row.numbers[at]) for row in rows] for at in steady}
    whole = {at: column for at, column in columns.items() if all(each.is_integer() for each in column)}
    strides = {at: {high - low for low, high in pairwise(column)} for at, column in whole.items()}
    if steps := sorted((at for at in whole if min(strides[at]) > 0), key=lambda at: len(strides[at])):
        return [(at,) for at in steps]
    rising = [at for at in whole if min(strides[at]) >= 0]
    pairs = [
        (major, minor)
        for major, minor in permutations(list(whole)[:_MAX_PAIRED_COLUMNS], 2)
        if major in rising and all(a < b for a, b in pairwise(zip(whole[major], whole[minor], strict=True)))
    ]
    return [*pairs] or [(at,) for at in rising] or [()]
