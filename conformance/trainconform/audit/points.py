"""The points at which a kill can land in a plain run, and which of them a default audit tries."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from trainconform.audit.names import Names
from trainconform.audit.runs import Kind, Run
from trainconform.audit.saves import Save
from trainconform.audit.states import State, key_of


@dataclass(frozen=True)
class Point:
    index: int
    """Of the last operation that has begun."""
    cut: int | None = None
    """The file's size, if the kill lands inside that write."""

    def state_in(self, run: Run) -> State:
        state = run.state_after(self.index)
        if self.cut is None:
            return state
        name = run.operations[self.index].name
        return state | {name: state[name].holding(state[name].read(self.cut))}

    def where_in(self, run: Run) -> str:
        operation = run.operations[self.index]
        if self.cut is not None:
            return f"inside `{operation}`, at byte {self.cut:,}"
        entry = run.state_after(self.index).get(operation.name)
        size = f", at byte {entry.size:,}" if entry and operation.kind == Kind.WRITE else ""
        return f"after `{operation}`{size}"

    @property
    def order(self) -> tuple[int, bool]:
        return self.index, self.cut is None


def points_of(save: Save, run: Run) -> list[Point]:
    """One for each state that the save passes through, its last included."""
    points = list(middles_of(save, run).values())
    points += [Point(at) for at in range(save.first, save.last + 1) if run.operations[at].state is not None]
    seen: dict[Hashable, Point | None] = {key_of(run.state_after(save.first - 1)): None}
    for point in sorted(points, key=lambda point: point.order):
        seen.setdefault(key_of(point.state_in(run)), point)
    return [point for point in seen.values() if point]


def middles_of(save: Save, run: Run) -> dict[str, Point]:
    """For each file that was seen to grow, the point at which it has half its size."""
    middles = {}
    for written in save.files:
        half = written.size // 2
        for at in written.version.writes:
            name = run.operations[at].name
            before, after = run.state_after(at - 1).get(name), run.state_after(at).get(name)
            if not (before and after and before.inode == after.inode and before.size < half <= after.size):
                continue
            if after.read(before.size) == before.read():
                middles[written.name] = Point(at, half if half < after.size else None)
    return middles


def saves_to_sweep(saves: Sequence[Save], run: Run, names: Names) -> list[Save]:
    """One of each shape, latest first. The first has nothing to lose, and no training follows the last."""

    def shape(save: Save) -> Hashable:
        operations = run.operations[save.first : save.last + 1]
        return frozenset((each.kind, names.pattern(each.name)) for each in operations)

    by_shape = {shape(save): save for save in saves[1:-1] or saves[1:]}
    return sorted(by_shape.values(), key=lambda save: -save.number)


def most_telling(save: Save, run: Run) -> list[Point]:
    """Best first. A file is tried empty, half written and whole, and not after each write."""
    middles = middles_of(save, run)
    sizes = {written.name: written.size for written in save.files}
    finished = {written.finished for written in save.files}
    finished |= {written.version.writes[-1] for written in save.files if written.version.writes}
    harms, halves, others = [], [], []
    for point in points_of(save, run):
        operation = run.operations[point.index]
        existed = operation.name in run.state_after(point.index - 1)
        if point in middles.values():
            halves.append(point)
        elif operation.kind in (Kind.REMOVE, Kind.RENAME) or (operation.kind == Kind.CREATE and existed):
            harms.append(point)
        elif operation.kind != Kind.WRITE or point.index in finished:
            others.append(point)
    by_size = [middles[name] for name in sorted(middles, key=lambda name: -sizes[name])]
    groups = [_ends_first(harms), [point for point in by_size if point in halves], _ends_first(others)]
    return list(_in_turn(groups))


def _ends_first(points: list[Point]) -> list[Point]:
    """The two ends, and then ever finer steps between them."""
    inner = sorted(range(1, len(points) - 1), key=lambda at: -(at & -at))
    return [points[at] for at in dict.fromkeys([0, len(points) - 1, *inner])] if points else []


def _in_turn(groups: list[list[Point]]) -> Iterator[Point]:
    for rank in range(max(map(len, groups))):
        yield from (group[rank] for group in groups if rank < len(group))


def timeline(save: Save, run: Run, unsafe: dict[int, bool]) -> str:
    """The save's operations. `unsafe` has those after which, or inside which, the outcome is known."""
    lines = []
    for text, group in groupby(range(save.first, save.last + 1), lambda at: str(run.operations[at])):
        indices = list(group)
        outcomes = [unsafe[at] for at in indices if at in unsafe]
        mark = "UNSAFE" if any(outcomes) else "safe" if outcomes else "-"
        lines.append(f"{mark:<6} {text}" + (f" ({len(indices)} calls)" if len(indices) > 1 else ""))
    return "\n".join(lines)
