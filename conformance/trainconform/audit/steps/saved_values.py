"""Whether a checkpoint holds a value that the agent saw."""

from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np

from trainconform.audit.agent.steps import digests
from trainconform.audit.steps.alignment import Difference
from trainconform.audit.steps.findings import Saved
from trainconform.audit.values.formats.buffers import buffer_of
from trainconform.audit.values.formats.tree import RawBytes
from trainconform.audit.values.reading import read_values
from trainconform.faults.content import Content

_MAX_LIST = 64
_MIN_RANDOM_INTEGER = 1 << 64


class _Index:
    def __init__(self) -> None:
        self.is_complete = True
        self.marks: dict[str, int] = {}
        """Arrays by digest, with their sizes, and large integers, with size 0."""
        self.numbers: list[tuple[str, float]] = []

    def add(self, name: str, value: object) -> None:
        if isinstance(value, RawBytes):
            self.is_complete = False
        elif isinstance(value, np.ndarray | np.generic) and value.size == 1:
            self.add(name, value.item())
        elif isinstance(value, np.ndarray):
            self.marks[digests.of_array(value)] = value.size
            if value.size <= _MAX_LIST and value.dtype.kind in "if":
                self.numbers += [(f"{name}.{at}", each) for at, each in enumerate(value.ravel().tolist())]
        elif isinstance(value, int) and value >= _MIN_RANDOM_INTEGER:
            self.marks[str(value)] = 0
        elif isinstance(value, int | float):
            self.numbers.append((name, value))


class SavedValues:
    def __init__(self, files: Iterable[Content]) -> None:
        self._files = list(files)

    @cached_property
    def _index(self) -> _Index:
        index = _Index()
        for file in self._files:
            for name, value in read_values(buffer_of(file)).items():
                index.add(name, value)
        index.is_complete &= bool(index.marks)
        return index

    def of_tensors(
        self, lost: list[Difference], earlier: Collection[object], others: Collection[object]
    ) -> Saved:
        """`earlier` has the holder's digests a step before, and `others` those of all other holders."""
        marks = self._index.marks
        if all(each.expected in marks for each in lost):
            return Saved.UNKNOWN if all(each.expected in others for each in lost) else Saved.NOT_LOADED
        if any(each.expected in marks and each.expected not in others for each in lost):
            return Saved.UNKNOWN
        stale = [each for each in earlier if each in marks and each not in others]
        if all(each.actual in stale for each in lost):
            return Saved.AT_ANOTHER_TIME
        return Saved.NO if self._index.is_complete and not stale else Saved.UNKNOWN

    def of_numbers(self, lost: list[Difference]) -> Saved:
        """A number could be there by chance, so it counts only under the name that its holder gives it."""
        under_name = [[x for name, x in self._index.numbers if _ends_with(name, each.name)] for each in lost]
        rows = list(zip(lost, under_name, strict=True))
        if all(each.expected in saved for each, saved in rows):
            return Saved.NOT_LOADED
        if all(each.actual in saved and each.expected not in saved for each, saved in rows):
            return Saved.AT_ANOTHER_TIME
        numbers = {value for _, value in self._index.numbers}
        is_absent = not any(under_name) and not all(each.expected in numbers for each in lost)
        return Saved.NO if is_absent and self._index.is_complete else Saved.UNKNOWN

    def of_generator(self, own: Collection[str], size: int | None, others: Collection[str]) -> Saved:
        """`own` has its marks around the save, and `others` those of the other generators."""
        marks = self._index.marks
        if any(each in marks and each not in others for each in own):
            return Saved.NOT_LOADED
        # NumPy's key may have been saved as a list, with or without its position.
        alike = [mark for mark, each in marks.items() if size is not None and abs(each - size) <= bool(size)]
        is_absent = size is not None and all(each in others and each not in own for each in alike)
        return Saved.NO if is_absent and self._index.is_complete else Saved.UNKNOWN


def _ends_with(saved_name: str, name: str) -> bool:
    name = name.partition(" of group ")[0]
    return any(saved_name == each or saved_name.endswith(f".{each}") for each in (name, f"_{name}"))
