"""Converts a saved position for another number of ranks, so that no row is repeated or skipped."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from trainref import rng
from trainref.arguments import integer
from trainref.distributed import get_world_size
from trainref.io.partition import EarlierStages, Stage, batches_in, padded, rows_of_rank
from trainref.io.progress import EpochProgress, check_config
from trainref.io.sampler import DistributedBatchSampler, is_builtin_sampler


def is_from_other_ranks(state: Mapping[str, Any], config: Mapping[str, Any]) -> bool:
    saved, own = state.get("num_replicas") or 1, config.get("num_replicas") or 1
    return saved != own or (own == 1 and _saved_world(state) != get_world_size())


def resharded(
    progress: EpochProgress, state: Mapping[str, Any], config: Mapping[str, Any], sampler: Any
) -> EpochProgress:
    """Convert `progress`, which was saved in `state`, for a loader with this config and sampler."""
    saved, own = state.get("num_replicas"), config.get("num_replicas")
    check_config(state, config, ["dataset_kind", *(["dataset_length"] if saved or own else [])])
    if progress.position:
        _check_rows_are_known(progress, state, sampler)
        if saved or own:
            check_config(state, config, ["shuffle", "drop_last"])
            progress = replace(progress, earlier=_stages_up_to(progress, state, len(sampler.dataset)))
        elif state.get("dataset_length") != config["dataset_length"]:
            raise cannot_reshard(state, progress.position, "the dataset's length has changed with the ranks")
        else:
            check_config(state, config)  # each rank reads the whole dataset, so the position still holds
    if sampler is None:
        # A stream's generator states may come from another rank.
        progress = replace(progress, generators=None)
    if progress.sampler_epoch is None and own:
        progress = replace(progress, sampler_epoch=progress.epoch)
    return progress


def cannot_reshard(state: Mapping[str, Any], position: int, reason: str) -> ValueError:
    saved, own = _saved_world(state), get_world_size()
    change = f"from {saved} to {own} ranks" if saved != own else "to another number of ranks"
    return ValueError(
        f"cannot change {change} {position} batches into an epoch, since rows would be repeated or skipped: "
        f"{reason}. Finish the epoch on the saved number of ranks, or start a new job from the saved weights"
    )


def batches_left(sampler: Any, earlier: EarlierStages) -> int:
    ranks = getattr(sampler, "nranks", 1)
    return batches_in(len(earlier.unread), ranks, sampler.batch_size, sampler.drop_last)


def rest_of_epoch(sampler: Any, earlier: EarlierStages) -> Iterator[list[int]]:
    """Return this rank's batches of the unread rows. This replaces one pass over the sampler."""
    rank, ranks = 0, 1
    if isinstance(sampler, DistributedBatchSampler):
        rank, ranks = sampler.local_rank, sampler.nranks
        sampler.epoch += sampler.shuffle
    rows = rows_of_rank(padded(earlier.unread, ranks), rank, ranks, sampler.batch_size)
    batches: Iterator[list[int]] = sampler._batches_of(rows)
    return batches


def _saved_world(state: Mapping[str, Any]) -> Any:
    return state.get("world_size", get_world_size())  # the first release did not save it


def _check_rows_are_known(progress: EpochProgress, state: Mapping[str, Any], sampler: Any) -> None:
    saved, own = state.get("num_replicas"), getattr(sampler, "nranks", None)
    if sampler is None:
        reason = "a stream does not tell which of its rows each rank has read"
    elif not is_builtin_sampler(sampler):
        reason = f"this batch_sampler ({type(sampler).__name__}) has its own order"
    elif saved is None and own and _saved_world(state) > 1:
        reason = "the saved ranks did not share the rows by a DistributedBatchSampler"
    elif own is None and saved and get_world_size() > 1:
        reason = "these ranks do not share the rows by a DistributedBatchSampler"
    else:
        return
    raise cannot_reshard(state, progress.position, reason)


def _stages_up_to(progress: EpochProgress, state: Mapping[str, Any], length: int) -> EarlierStages:
    replicas = state.get("num_replicas")
    ranks = integer("the loader state's num_replicas", 1 if replicas is None else replicas)
    batch_size = integer("the loader state's batch_size", state.get("batch_size"))
    if state.get("batch_count") not in (None, batches_in(length, ranks, batch_size, state["drop_last"])):
        raise cannot_reshard(state, progress.position, "the saved sampler had another number of rows")
    earlier = progress.earlier or EarlierStages(length, _shuffle_seed(progress, state), ())
    batches = progress.position - earlier.batches
    rows = len(earlier.unread) if earlier.stages else length
    if batches > (most := batches_in(rows, ranks, batch_size, state["drop_last"])):
        raise ValueError(
            f"the state is at batch {progress.position}, but its epoch has {earlier.batches + most}"
        )
    if not batches:
        return earlier
    return replace(earlier, stages=(*earlier.stages, Stage(replicas, batch_size, batches)))


def _shuffle_seed(progress: EpochProgress, state: Mapping[str, Any]) -> int | None:
    if not state["shuffle"]:
        return None
    if state.get("num_replicas") is not None:
        return integer("the loader state's sampler_epoch", progress.sampler_epoch, low=0)
    with rng.keyed(progress.epoch_key("order")):
        return rng.next_key()  # the one draw of BatchSampler
