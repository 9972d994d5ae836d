"""A save on several ranks: each writes its shard, and then rank 0 commits them with the manifest.

Each phase ends on all ranks together, with the error of any. The folder of shards is new for each save, so a
save never writes to a file that a manifest names.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from trainref.device import Array
from trainref.device.transfer import HostBuffers
from trainref.distributed.agreement import failing_together
from trainref.distributed.environment import current_group
from trainref.distributed.group import ProcessGroup
from trainref.optimizer.sharding import LocalShard
from trainref.serialization import frozen_copy
from trainref.serialization.manifest import Manifest, folder_name, new_save_id, shard_name
from trainref.serialization.shard_writer import ShardEncoder, leaves, shard_entries, write_shard
from trainref.serialization.values import check_savable
from trainref.storage import Location, storage_of
from trainref.training import shard_relay
from trainref.training.divergence import Counts, DivergenceCheck, NonFiniteCounts
from trainref.training.reporter import numbers_in
from trainref.training.shard_folders import remove_shards
from trainref.training.shard_plan import plan_shard
from trainref.training.snapshot_folder import SnapshotFolder, State
from trainref.training.trainer import Trainer


def with_local_shards(trainer: Trainer, get_state: Callable[[], State]) -> State:
    """Call `get_state` while the updater's sharded optimizers give their shards, and gather nothing."""
    given: list[LocalShard] = []
    with ExitStack() as stack:
        for optimizer in trainer.updater.optimizers.values():
            stack.enter_context(optimizer._giving_local_shards(given))
        state = get_state()
    # A subclass's state_dict that converts the moments needs their values, so they are gathered after all.
    is_converted = not {id(leaf) for _, leaf in leaves(state)}.issuperset(map(id, given))
    return get_state() if current_group().any("the state of a snapshot", is_converted) else state


class ShardedSave:
    """All ranks make one, in the training thread. With `buffers` it is a copy, for any thread to `run`."""

    def __init__(self, own: State, trainer: Trainer, buffers: HostBuffers | None) -> None:
        group = current_group()
        plan = plan_shard(own, trainer, group)
        self._iteration, self._replicated = own["iteration"], plan.replicated
        with failing_together(group, "the copying of a snapshot"):
            check_savable(own)
            arrays, self._names = shard_entries(plan.state, plan.shared)
            contents = arrays, own["trainer"]["observation"]
            self._contents = (lambda: contents) if buffers is None else frozen_copy(contents, buffers)

    def run(
        self, group: ProcessGroup, path: Location, folder: SnapshotFolder | None, divergence: DivergenceCheck
    ) -> None:
        """`path` is the folder of snapshots as this rank names it. Only rank 0 has `folder`."""
        with failing_together(group, "the check of a snapshot"):
            arrays, observation = self._contents()
            counts = divergence.count({key: arrays[name] for key, name in self._names.items()})
        save_ids, by_rank = zip(
            *group.all_gather_object("the id of a save", (new_save_id(), counts)), strict=True
        )
        save_id, all_counts = save_ids[0], self._with_replicas_whole(by_rank, group.rank)
        shards, storage = path / folder_name(self._iteration, save_id), storage_of(path)
        try:
            with failing_together(group, "the start of a save"):
                divergence.check_counts(self._iteration, all_counts, group.rank)
                if folder is not None:
                    storage.make_folders(shards)
            encoder = self._write(group, shards, arrays)
            records = tuple(group.all_gather_object("the checksums of the shards", encoder.record))
            with failing_together(group, "the syncing of the shards' folder"):
                if folder is not None:
                    for rank in range(group.size):
                        storage.size(shards / shard_name(rank))  # never commit what only another host sees
                    storage.sync_folder(shards)
        except Exception:
            if folder is not None:
                remove_shards(shards, ignore_errors=True)
            raise
        # After an error from here on the manifest may be in place, so the shards are left to the next start.
        with failing_together(group, "the commit of a snapshot"):
            if folder is not None:
                reported = dict(numbers_in(observation))
                folder.add(Manifest(self._iteration, save_id, records, reported, not any(by_rank)))

    def _with_replicas_whole(self, by_rank: Sequence[Counts], rank: int) -> Counts:
        """Return a rank's counts, with the other ranks' parts of replicated tensors added."""
        totals = dict(by_rank[rank])
        for key in self._replicated.intersection(key for each in by_rank for key in each):
            parts = [each[key] for each in by_rank if key in each]
            totals[key] = NonFiniteCounts(*map(sum, zip(*parts, strict=True)))
        return totals

    def _write(self, group: ProcessGroup, shards: Location, arrays: dict[str, Array]) -> ShardEncoder:
        # The folder is the evidence of a shared filesystem. Its name is random and no rank has looked it up
        # before, so no cache has an answer; and a wrong "no" would only cost time.
        has_access = group.all_gather_object(
            "the sharing of a folder", storage_of(shards).can_write_in(shards)
        )
        encoder, errors = ShardEncoder(arrays), []
        with failing_together(group, "the writing of the shards"):
            if group.rank and not has_access[group.rank]:
                shard_relay.send_writes(group, encoder)
                return encoder
            try:
                write_shard(shards / shard_name(group.rank), encoder)
            except Exception as error:
                errors.append(error)
            for rank in range(1, group.size):
                try:
                    if group.rank == 0 and not has_access[rank]:
                        shard_relay.write_for(group, rank, shards / shard_name(rank))
                except Exception as error:
                    errors.append(error)
            if errors:
                raise errors[0]
        return encoder
