"""Remembers restarts, within bounds on memory and scratch space. One that is forgotten is run again."""

import io
import pickle
import zlib
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any
from weakref import ref

from trainconform.audit.runs import CommandRun
from trainconform.faults.blocks import Block

MAX_OPERATIONS = 20_000
# A restart is compared with those from just before and just after its save.
_MIN_UNPACKED = 3


class _Packed:
    """A history takes over a kilobyte for each operation, and this about a fiftieth of that."""

    def __init__(self, run: CommandRun) -> None:
        self.blocks: set[Block] = set()
        pickler = pickle.Pickler(file := io.BytesIO())
        pickler.dispatch_table = {Block: self._keep}
        pickler.dump(run)
        self._data, self._run = zlib.compress(file.getvalue(), 1), ref(run)

    def _keep(self, block: Block) -> Any:
        self.blocks.add(block)
        return block.__reduce__()

    def unpacked(self) -> CommandRun:
        return self._run() or pickle.loads(zlib.decompress(self._data))


class RestartCache(MutableMapping[Hashable, CommandRun]):
    def __init__(self) -> None:
        # Both have the least recently used first.
        self._recent: dict[Hashable, CommandRun] = {}
        self._packed: dict[Hashable, _Packed] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._recent or key in self._packed

    def __getitem__(self, key: Hashable) -> CommandRun:
        self[key] = run = self._recent.get(key) or self._packed[key].unpacked()
        return run

    def __setitem__(self, key: Hashable, run: CommandRun) -> None:
        del self[key]
        self._recent[key] = run
        while sum(len(each.history.operations) for each in self._recent.values()) > MAX_OPERATIONS:
            if not self._pack_oldest():
                break

    def __delitem__(self, key: Hashable) -> None:
        self._recent.pop(key, None)
        self._packed.pop(key, None)

    def __iter__(self) -> Iterator[Hashable]:
        return iter([*self._packed, *self._recent])

    def __len__(self) -> int:
        return len(self._recent) + len(self._packed)

    def _pack_oldest(self) -> bool:
        if len(self._recent) <= _MIN_UNPACKED:
            return False
        key = next(iter(self._recent))
        self._packed[key] = _Packed(self._recent.pop(key))
        return True

    def releases(self, is_worth_it: Callable[[set[Block]], bool]) -> Iterator[None]:
        """Each step forgets the oldest restart that is worth it, for the blocks that no recent one shares."""
        while self._pack_oldest():
            pass
        shared = {block for run in self._recent.values() for block in _Packed(run).blocks}
        for key in list(self._packed):
            if is_worth_it(self._packed[key].blocks - shared):
                del self._packed[key]
                yield
