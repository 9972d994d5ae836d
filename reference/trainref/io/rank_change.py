"""A saved place, carried over to another number of ranks so that no row is read twice or skipped."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from trainref import rng
from trainref.distributed import get_world_size
from trainref.io.arguments import whole_number
from trainref.io.dealing import EarlierStages, Stage, batches_in, padded, share_of
from trainref.io.progress import Progress, check_plan
from trainref.io.sampler import BatchSampler, DistributedBatchSampler


def is_from_other_ranks(state: Mapping[str, Any], plan: Mapping[str, Any]) -> bool:
    saved, own = state.get("num_replicas") or 1, plan.get("num_replicas") or 1
    return saved != own or (own == 1 and _saved_world(state) != get_world_size())


def carried_over(
    progress: Progress, state: Mapping[str, Any], plan: Mapping[str, Any], sampler: Any
) -> Progress:
    """`progress`, which was saved in `state`, for a loader with this plan and sampler."""
    saved, own = state.get("num_replicas"), plan.get("num_replicas")
    check_plan(state, plan, ["dataset_kind", *(["dataset_length"] if saved or own else [])])
    if progress.position:
        _check_rows_are_known(progress, state, sampler)
        if saved or own:
            check_plan(state, plan, ["shuffle", "drop_last"])
            progress = replace(progress, earlier=_stages_up_to(progress, state, len(sampler.dataset)))
        elif state.get("dataset_length") != plan["dataset_length"]:
            raise cannot_share(state, progress.position, "the dataset's length has changed with the ranks")
        else:
            check_plan(state, plan)  # each rank reads the whole dataset, so it just goes on
    if sampler is None:
        progress = replace(progress, generators=None)  # a stream's may be another rank's
    if progress.sampler_epoch is None and own:
        progress = replace(progress, sampler_epoch=progress.epoch)
    return progress


def cannot_share(state: Mapping[str, Any], position: int, reason: str) -> ValueError:
    saved, own = _saved_world(state), get_world_size()
    change = f"from {saved} to {own} ranks" if saved != own else "to another number of ranks"
    return ValueError(
        f"cannot change {change} {position} batches into an epoch, since rows would be repeated or skipped: "
        f"{reason}. Finish the epoch on the saved number of ranks, or start a new job from the saved weights"
    )


def deals_known_order(sampler: Any) -> bool:
    ours = BatchSampler.__iter__, DistributedBatchSampler.__iter__
    return getattr(type(sampler), "__iter__", None) in ours and sampler.sampler is None


def batches_left(sampler: Any, earlier: EarlierStages) -> int:
    ranks = getattr(sampler, "nranks", 1)
    return batches_in(len(earlier.unread), ranks, sampler.batch_size, sampler.drop_last)


def rest_of_epoch(sampler: Any, earlier: EarlierStages) -> Iterator[list[int]]:
    """This rank's batches of the unread rows. It takes the place of a pass over the sampler."""
    rank, ranks = 0, 1
    if isinstance(sampler, DistributedBatchSampler):
        rank, ranks = sampler.local_rank, sampler.nranks
        sampler.epoch += sampler.shuffle
    batches: Iterator[list[int]] = sampler._cut(
        share_of(padded(earlier.unread, ranks), rank, ranks, sampler.batch_size)
    )
    return batches


def _saved_world(state: Mapping[str, Any]) -> Any:
    return state.get("world_size", get_world_size())  # the first release did not save it


def _check_rows_are_known(progress: Progress, state: Mapping[str, Any], sampler: Any) -> None:
    saved, own = state.get("num_replicas"), getattr(sampler, "nranks", None)
    if sampler is None:
        reason = "a stream does not tell which of its rows each rank has read"
    elif not deals_known_order(sampler):
        reason = f"the order of this batch_sampler ({type(sampler).__name__}) is its own"
    elif saved is None and own and _saved_world(state) > 1:
        reason = "the saved ranks did not share the rows by a DistributedBatchSampler"
    elif own is None and saved and get_world_size() > 1:
        reason = "these ranks do not share the rows by a DistributedBatchSampler"
    else:
        return
    raise cannot_share(state, progress.position, reason)


def _stages_up_to(progress: Progress, state: Mapping[str, Any], length: int) -> EarlierStages:
    replicas = state.get("num_replicas")
    ranks = whole_number("the loader state's num_replicas", 1 if replicas is None else replicas, least=1)
    batch_size = whole_number("the loader state's batch_size", state.get("batch_size"), least=1)
    if state.get("batch_count") not in (None, batches_in(length, ranks, batch_size, state["drop_last"])):
        raise cannot_share(state, progress.position, "the saved sampler had another number of rows")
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


def _shuffle_seed(progress: Progress, state: Mapping[str, Any]) -> int | None:
    if not state["shuffle"]:
        return None
    if state.get("num_replicas") is not None:
        return whole_number("the loader state's sampler_epoch", progress.sampler_epoch, least=0)
    with rng.keyed(progress.epoch_key("order")):
        return rng.next_key()  # the one draw of BatchSampler
