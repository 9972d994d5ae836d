"""Converts the per-rank parts of a snapshot for another number of ranks."""

import logging
from typing import Any

from trainref.distributed.environment import current_group
from trainref.io import DataLoader
from trainref.io.rank_change import cannot_reshard
from trainref.training.evaluator import Evaluator
from trainref.training.gradients import mean_gradient_state
from trainref.training.random_state import RandomState, branched, get_random_state
from trainref.training.snapshot_folder import State
from trainref.training.trainer import Trainer

logger = logging.getLogger(__name__)


def for_other_ranks(own: State, saved: list[State], trainer: Trainer) -> State:
    """`saved` has each saved rank's part. `own` is this rank's, or rank 0's if this rank is new."""
    group, updater = current_group(), trainer.updater
    is_new = group.rank >= len(saved)
    first_random = group.broadcast_object("the resuming on other ranks", get_random_state())
    skipped = [name for name, entry in trainer.extensions.items() if isinstance(entry.extension, Evaluator)]
    extensions = {name: state for name, state in own["trainer"]["extensions"].items() if name not in skipped}
    random = _random_state_of_new_rank(own, first_random) if is_new else own["trainer"]["random"]
    implicit = dict(own["trainer"].get("unlisted", {}))
    if is_new:
        implicit["first_ranks_generators"] = implicit.pop("generators", {})
    replaced = {
        "loader": _loader_position(own["loader"], updater.dataloader, len(saved), is_new),
        "gradients": {name: _gradients(name, own, saved, trainer) for name in updater.models},
        "trainer": {**own["trainer"], "extensions": extensions, "random": random, "unlisted": implicit},
    }
    if group.rank == 0:
        logger.warning("the snapshot is from %d ranks, and this job has %d", len(saved), group.size)
    return replaced


def _loader_position(saved_loader: State, loader: object, saved_ranks: int, is_new: bool) -> State:
    state = saved_loader["state"]
    if isinstance(loader, DataLoader) and isinstance(state, dict):
        # The loader shares out the rest of the epoch, or refuses. The first release did not save its ranks.
        state = {"world_size": saved_ranks, **state}
        if is_new and not hasattr(loader.batch_sampler, "nranks"):
            state["key"] = loader.state_dict()["key"]  # with rank 0's it would read the same batches
    elif saved_loader["position"]:
        reason = f"the dataloader ({type(loader).__name__}) does not tell which rows each rank has read"
        raise cannot_reshard({"world_size": saved_ranks}, saved_loader["position"], reason)
    return {**saved_loader, "state": state, **({"generators": None} if is_new else {})}


def _gradients(model: str, own: State, saved: list[State], trainer: Trainer) -> dict[str, Any]:
    by_rank = [part["gradients"].get(model, {}) for part in saved]
    means = mean_gradient_state(trainer.updater.models[model], by_rank)
    # A further rank's part has the parameters that were outside DataParallel.
    unshared = saved[-1].get(f"{model}_params", {})
    kept = {name: gradient for name, gradient in own["gradients"].get(model, {}).items() if name in unshared}
    return {name: mean for name, mean in means.items() if name not in unshared} | kept


def _random_state_of_new_rank(first_rank: State, first_ranks_start: RandomState) -> RandomState:
    """A generator that the script seeds alike on all ranks follows rank 0's. The others stay distinct."""
    start, saved = get_random_state(), first_rank["trainer"]["random"]
    apart = branched(start, first_rank["iteration"])
    return {name: saved[name] if start[name] == first_ranks_start[name] else apart[name] for name in start}
