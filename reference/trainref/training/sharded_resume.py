"""Reads one rank's state from a sharded snapshot of any number of ranks. All ranks do so together.

A rank reads its own state, the part of the moments that it will keep, and an even part of what is replicated,
which the ranks then exchange. So on as many ranks as saved it, each reads little but its own shard.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Set
from typing import Any

import numpy as np

from trainref.device.base import HostArray
from trainref.distributed.agreement import failing_together
from trainref.distributed.environment import current_group
from trainref.optimizer import Optimizer
from trainref.optimizer.sharding import LocalShard
from trainref.serialization import DamagedFileError
from trainref.serialization.manifest import Manifest
from trainref.serialization.shard_reader import ShardFiles, ShardReader, Unread, UnreadLeaf
from trainref.serialization.shard_writer import leaves, mapped
from trainref.storage import Location
from trainref.tensor import Tensor
from trainref.training import shard_relay
from trainref.training.shard_plan import even_spans
from trainref.training.snapshot_folder import State
from trainref.training.trainer import Trainer
from trainref.training.updater import StandardUpdater

_READING = "the reading of a snapshot"
_ALIGNMENT = 64


class ShardedResume:
    """Damage that any rank finds is a `DamagedShardError` on all. The weights may have changed by then."""

    def __init__(self, manifest: Manifest, path: Location, trainer: Trainer) -> None:
        self._group, self._updater = current_group(), trainer.updater
        self._files = ShardFiles(manifest, path)
        self._saved_ranks = len(manifest.shards)
        nearest = self._group.rank * self._saved_ranks // self._group.size
        self._reader = ShardReader(manifest, self._files.fetch, nearest)
        self._is_relayed = False
        self._sharded = {
            f"{name}_optimizer": optimizer
            for name, optimizer in trainer.updater.optimizers.items()
            if optimizer._sharding.is_sharded and self._group.size > 1
        }
        self._unread: State = {}
        self._arrays: dict[Unread, HostArray] = {}
        self._moments: dict[LocalShard, Unread] = {}  # those that are still to be read

    def read(self, own_part: Callable[[State, State], State]) -> tuple[State, list[State]]:
        """Return this rank's state, and what a rank change needs of all. Nothing changes yet.

        `own_part` makes this rank's state from rank 0's and its own. The values of replicated weights and of
        sharded moments are left to `finish`.
        """
        rank, reader = self._group.rank, self._reader
        own: State = {}
        saved: list[State] = []

        def read_own() -> None:
            first = reader.state(0)
            own.update(own_part(first, reader.state(rank) if 0 < rank < self._saved_ranks else {}))
            if self._saved_ranks != self._group.size:
                saved[:] = [_for_rank_change(reader.state(each)) for each in range(self._saved_ranks)]
            self._arrays = {array: np.empty(array.shape, array.dtype) for array in self._replicated}
            for array in _arrays_in([self._without_moments(own), saved]):
                if array not in self._arrays:
                    self._arrays[array] = reader.read(array)

        self._on_each_rank(read_own)
        self._read_replicated(set(self._replicated) - self._weights)
        self._unread = own
        filled = functools.cache(self._filled)  # what was tied stays tied
        state, saved = mapped(
            (own, saved), lambda _, leaf: filled(leaf) if type(leaf) is UnreadLeaf else leaf
        )
        return state, saved

    def finish(self, own: State) -> None:
        """If `own` fits, load the weights. Then read this rank's moments, which the weights match up."""
        if self._group.size == 1:
            return
        try:
            with failing_together(self._group, "the check of a snapshot"):
                self._updater.check_state_dict(own)
        except ValueError:
            if type(self._updater).set_state_dict is StandardUpdater.set_state_dict:
                raise
            self._read_whole(own)  # the subclass may make it fit
            return
        self._aim_at_models(own)
        self._read_replicated(self._weights)
        self._arrays.clear()
        wanted: list[tuple[LocalShard, slice]] = []
        with failing_together(self._group, "the loading of the weights"):
            for name, model in self._updater.models.items():
                model.set_state_dict(own[f"{name}_params"])
                own[f"{name}_params"] = model.state_dict()
            for key, optimizer in self._sharded.items():
                wanted += _wanted_shards(optimizer, own[key])

        def read_shards() -> None:
            for shard, _ in wanted:
                self._reader.read_into(self._moments[shard], shard.start, shard.values)

        _allocate(wanted)
        self._on_each_rank(read_shards)

    def _read_whole(self, own: State) -> None:
        self._read_replicated(self._weights)
        whole: dict[LocalShard, Tensor] = {}
        self._on_each_rank(
            lambda: whole.update(
                {key: Tensor(self._reader.read(each)) for key, each in self._moments.items()}
            )
        )
        own.update(mapped(own, lambda _, leaf: whole[leaf] if isinstance(leaf, LocalShard) else leaf))

    def _aim_at_models(self, own: State) -> None:
        """Have weights on the CPU read straight into their parameters, which spares memory and a copy."""
        places = [
            (f"{name}_params", key, target)
            for name, model in self._updater.models.items()
            for key, target in model.state_dict().items()
        ]
        arrays = [getattr(self._unread[part][key], "array", None) for part, key, _ in places]
        uses = Counter([*arrays, *(id(target) for _, _, target in places)])  # what is tied is read aside
        for (part, key, target), array in zip(places, arrays, strict=True):
            is_plain = type(target.array) is np.ndarray and target.array.flags.c_contiguous
            if array in self._weights and is_plain and uses[array] == uses[id(target)] == 1:
                self._arrays[array] = target.array
                own[part][key] = self._unread[part][key].holding(target.array)

    def _read_replicated(self, arrays: Set[Unread]) -> None:
        """Each rank reads the part that it would write, and passes it to the others."""

        def parts_of(rank: int) -> Iterator[tuple[Unread, int, HostArray]]:
            sizes = [(array.size, array.dtype.itemsize) for array in self._replicated]
            for array, span in zip(self._replicated, even_spans(sizes, rank, self._group.size), strict=True):
                if span and array in arrays:
                    yield array, span.start, self._arrays[array].reshape(-1)[span.start : span.stop]

        def read_own() -> None:
            for part in parts_of(self._group.rank):
                self._reader.read_into(*part)

        self._on_each_rank(read_own)
        for root in range(self._group.size):
            for _, _, values in parts_of(root):
                self._group.share(values, root)

    @functools.cached_property
    def _weights(self) -> set[Unread]:
        """The replicated arrays that only one model's state holds. One process reads them with the rest."""
        if self._group.size == 1:
            return set()
        first, keys = self._reader.state(0), [f"{name}_params" for name in self._updater.models]
        holders = Counter(array for value in first.values() for array in _arrays_in(value))
        weights = _arrays_in([first.get(key) for key in keys])
        return {array for array in weights if array.rank is None and holders[array] == 1}

    @functools.cached_property
    def _replicated(self) -> list[Unread]:
        return [
            each for each in _arrays_in(self._without_moments(self._reader.state(0))) if each.rank is None
        ]

    def _without_moments(self, state: State) -> State:
        """Leave out what the sharded optimizers divide among the ranks."""
        divided = {"parameters": None, "master_weights": None}
        return state | {key: state[key] | divided for key in self._sharded if key in state}

    def _filled(self, leaf: UnreadLeaf) -> Any:
        if leaf.array in self._arrays:
            return leaf.holding(self._arrays[leaf.array])
        shard = LocalShard(leaf.array.shape, 0, np.empty(0, leaf.array.dtype))
        self._moments[shard] = leaf.array
        return shard

    def _on_each_rank(self, read: Callable[[], None]) -> None:
        """Only rank 0's view of the files counts: a rank that fails to read them tries again through it.

        That covers a rank with no such folder, with an old copy of it, or with stale answers from NFS.
        """
        group = self._group
        with failing_together(group, _READING):
            try:
                if not self._is_relayed:
                    read()
            except (DamagedFileError, OSError):
                if group.rank == 0:
                    raise
                self._is_relayed = True
                self._reader.fetch = functools.partial(shard_relay.fetch_through_first, group)
        relayed = group.all_gather_object("the sharing of a folder", self._is_relayed)
        with failing_together(group, _READING):
            if self._is_relayed:
                try:
                    read()
                finally:
                    shard_relay.stop_fetching(group)
            for rank in range(group.size):
                if group.rank == 0 and relayed[rank]:
                    shard_relay.read_for(group, rank, self._files)


def _arrays_in(state: object) -> list[Unread]:
    return [*dict.fromkeys(leaf.array for _, leaf in leaves(state) if isinstance(leaf, UnreadLeaf))]


def _for_rank_change(state: State) -> State:
    """A rank's pending gradients, and the names of the weights that are its own."""
    weights = {key: dict.fromkeys(value) for key, value in state.items() if str(key).endswith("_params")}
    return {**weights, "gradients": state["gradients"]}


def _allocate(shards: list[tuple[LocalShard, slice]]) -> None:
    """One block for all gets huge pages. Many small ones take longer to fault in than to read."""
    sizes = [(span.stop - span.start) * shard.dtype.itemsize for shard, span in shards]
    *starts, total = itertools.accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
    memory = np.empty(total, np.uint8)
    for (shard, span), start, size in zip(shards, starts, sizes, strict=True):
        shard.start, shard.values = span.start, memory[start : start + size].view(shard.dtype)


def _wanted_shards(optimizer: Optimizer, state: State) -> list[tuple[LocalShard, slice]]:
    slots, _, match = optimizer._checked(state)
    return [
        (value, optimizer._sharding.local_span(parameter))
        for parameter, name in match.names.items()
        for value in slots[name].values()
        if isinstance(value, LocalShard)
    ]
