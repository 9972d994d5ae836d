"""What each rank writes: its own state, its optimizer shard, and an even part of what is replicated."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from trainref.device import Array, to_host
from trainref.distributed.group import ProcessGroup
from trainref.distributed.reducer import Reducer
from trainref.optimizer.sharding import LocalShard
from trainref.serialization.shard_writer import Piece, array_in, leaves
from trainref.serialization.streams import blocks_of
from trainref.serialization.values import KeyPath
from trainref.training.snapshot_folder import State
from trainref.training.trainer import Trainer

Arrays = dict[int, tuple[KeyPath, Any]]  # by id, with the first path to each


class ShardPlan(NamedTuple):
    """`state` is all of rank 0's, or what is specific to another rank. `shared` is for `shard_entries`."""

    state: State
    shared: dict[int, tuple[KeyPath, Piece]]
    replicated: frozenset[KeyPath]


def plan_shard(own: State, trainer: Trainer, group: ProcessGroup) -> ShardPlan:
    """All ranks call this. Nothing large is copied or sent."""
    part = _unshared(own, trainer)
    unshared = {id(array_in(leaf)) for _, leaf in leaves(part)}
    sharded: Arrays = {}
    replicated: Arrays = {}
    for path, leaf in leaves(own):
        if isinstance(leaf, LocalShard):
            sharded.setdefault(id(leaf.array), (path, leaf))
        elif (array := array_in(leaf)) is not None and id(array) not in unshared:
            replicated.setdefault(id(array), (path, array))

    shared = {
        key: (path, Piece(leaf.start, leaf.values.reshape(-1))) for key, (path, leaf) in sharded.items()
    }
    arrays = [array for _, array in replicated.values()]
    if _are_replicas_equal(own["iteration"], sharded, replicated, trainer, group):
        spans = even_spans([(array.size, array.itemsize) for array in arrays], group.rank, group.size)
    else:
        # Pieces of unequal replicas would join to a state that no rank had, so rank 0's is saved.
        spans = [range(0 if group.rank else array.size) for array in arrays]
    for (key, (path, array)), span in zip(replicated.items(), spans, strict=True):
        shared[key] = path, Piece(span.start, _elements(array, span))
    return ShardPlan(part if group.rank else own, shared, frozenset(path for path, _ in replicated.values()))


def even_spans(arrays: Sequence[tuple[int, int]], rank: int, ranks: int) -> list[range]:
    """Cut arrays, given by size and item size, into equal runs of bytes. Return a rank's elements of each."""
    total = sum(size * item for size, item in arrays)
    edges, spans, start = (total * rank // ranks, total * (rank + 1) // ranks), [], 0
    for size, item in arrays:
        spans.append(range(*(min(max((edge - start) // item, 0), size) for edge in edges)))
        start += size * item
    return spans


def _elements(array: Array, span: range) -> Array:
    """A whole array keeps its shape, for other tools."""
    if len(span) == array.size:
        return array
    if not span:
        return array[:0] if array.ndim else array.reshape(-1)[:0]
    row = array.size // len(array)
    rows = array[span.start // row : -(-span.stop // row)]  # of a strided array, only these are copied
    return rows.reshape(-1)[span.start % row :][: len(span)]


def _are_replicas_equal(
    iteration: int, sharded: Arrays, replicated: Arrays, trainer: Trainer, group: ProcessGroup
) -> bool:
    """Raise if the ranks cannot be saved together at all."""
    reducers = {each.reducer for model in trainer.updater.models.values() for each in model.parameters()}
    by_serial = {each.serial: each._replicas.history() for each in reducers if isinstance(each, Reducer)}
    histories = [by_serial[serial] for serial in sorted(by_serial)]
    own = iteration, _layout(sharded), _layout(replicated), histories
    iterations, shards, replicas, all_histories = zip(
        *group.all_gather_object("a snapshot", own), strict=True
    )
    if others := [each for each in iterations if each != iterations[0]]:
        raise RuntimeError(f"rank 0 saves iteration {iterations[0]}, but another rank is at {others[0]}")
    if len(set(shards)) > 1:
        raise RuntimeError("the ranks' optimizers have loaded different states")
    if len(set(replicas)) > 1:
        return False
    # Only a step on averaged gradients is sure to keep them equal.
    if all(each == histories for each in all_histories) and not any(written for _, written in histories):
        return True
    return group.all_equal("the comparison of replicas", _checksum(each for _, each in replicated.values()))


def _layout(arrays: Arrays) -> int:
    forms = [(path, array.dtype.str, tuple(array.shape)) for path, array in arrays.values()]
    return xxhash.xxh3_64_intdigest(ascii(forms).encode())


def _checksum(arrays: Iterable[Array]) -> int:
    checksum = xxhash.xxh3_64()
    for array in arrays:
        for block in blocks_of(array):
            checksum.update(to_host(block).tobytes())
    return checksum.intdigest()


def _unshared(own: State, trainer: Trainer) -> State:
    """The state without the parameters that DataParallel keeps equal, their optimizers and their averages."""
    part, updater = dict(own), trainer.updater
    for key in (f"{name}_params" for name in updater.models):
        part[key] = {name: tensor for name, tensor in own[key].items() if tensor.reducer is None}
    for name, optimizer in updater.optimizers.items():
        if all(parameter.reducer is not None for parameter in optimizer._slots):
            del part[f"{name}_optimizer"]
    extensions, shared = dict(own["trainer"]["extensions"]), {}
    for name, entry in trainer.extensions.items():
        keys: list[str] = getattr(entry.extension, "_keys_equal_on_all_ranks", list)()
        if keys:
            extensions[name] = {key: value for key, value in extensions[name].items() if key not in keys}
            shared[name] = keys
    if shared:
        part["trainer"] = {**own["trainer"], "extensions": extensions, "as_on_first_rank": shared}
    return part
