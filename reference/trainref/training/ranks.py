"""One snapshot for all ranks: rank 0's state, and under "ranks" what each other rank has of its own.

Rank 0 alone touches the folder. It writes only once it has every rank's part, so a file is a whole job.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

from trainref.device import current_device
from trainref.distributed.environment import current_group
from trainref.io import DataLoader
from trainref.serialization import frozen_copy
from trainref.serialization.frozen import with_tensors_on
from trainref.training.evaluator import Evaluator
from trainref.training.random_state import get_random_state
from trainref.training.snapshot_folder import SnapshotFolder, State

if TYPE_CHECKING:
    from trainref.training.trainer import Trainer
    from trainref.training.updater import StandardUpdater


def any_rank(operation: str, vote: object) -> bool:
    """Whether `vote` is true on any rank, so that all take the same turn."""
    return any(current_group().meet(operation, bool(vote)))


def joint_state(own: State, updater: StandardUpdater) -> State:
    """On rank 0, the state with the other ranks' parts. All ranks call this."""
    group = current_group()
    if group.size == 1:
        return own
    parts = group.gather("a snapshot", frozen_copy(_unshared(own, updater))() if group.rank else own)[1:]
    if others := [part["iteration"] for part in parts if part["iteration"] != own["iteration"]]:
        raise RuntimeError(f"rank 0 saves iteration {own['iteration']}, but another rank is at {others[0]}")
    return {**own, "ranks": parts}


def _unshared(own: State, updater: StandardUpdater) -> State:
    """The state without the parameters that DataParallel keeps equal, and without their optimizers."""
    part = dict(own)
    for key in (f"{name}_params" for name in updater.models):
        part[key] = {name: tensor for name, tensor in own[key].items() if tensor.sink is None}
    for name, optimizer in updater.optimizers.items():
        if all(parameter.sink is not None for parameter in optimizer._slots):
            del part[f"{name}_optimizer"]
    return part


def resume(trainer: Trainer, folder: SnapshotFolder | None) -> State | None:
    """Give each rank's updater its part of the newest good snapshot, if any, and return that part."""
    group = current_group()
    own: State | None = None

    def restore(joint: State | None) -> None:
        nonlocal own
        joint = group.spread("the resuming of a snapshot", joint)
        if joint is not None:
            own = _own_part(joint, trainer)
            trainer.updater.set_state_dict(own)
        group.meet("the end of a resume", None)  # the folder is tidied only if every rank has accepted

    if folder is None or folder.resume(restore) is None:
        restore(None)
    return own


def _own_part(joint: State, trainer: Trainer) -> State:
    group, updater = current_group(), trainer.updater
    parts: list[State] = [{}, *joint.get("ranks", [])]
    part = parts[group.rank] if group.rank < len(parts) else {}
    weights = [key for name in updater.models if (key := f"{name}_params") in joint]
    own = {key: value for key, value in {**joint, **part}.items() if key != "ranks"}
    own |= {key: {**joint[key], **part.get(key, {})} for key in weights}
    if len(parts) != group.size and "trainer" in own:
        own |= _for_other_ranks(own, trainer, saved_ranks=len(parts))
    # Weights and moments are copied into place, so a GPU need not hold them twice.
    copied = {*weights, *(f"{name}_optimizer" for name in updater.optimizers)}
    return {
        key: value if key in copied else with_tensors_on(current_device(), value)
        for key, value in own.items()
    }


def _for_other_ranks(own: State, trainer: Trainer, saved_ranks: int) -> State:
    """What replaces the parts that only mean something with the saved number of ranks."""
    group, position = current_group(), own["loader"]["position"]
    if group.rank == 0:
        repeated = f" The epoch starts again, which repeats its first {position} batches." if position else ""
        warnings.warn(
            f"the snapshot is from {saved_ranks} ranks, and this job has {group.size}. Weights, optimizer "
            "and counters are resumed; the data is dealt anew, and gradients that awaited a step are "
            f"dropped.{repeated}",
            stacklevel=1,
        )
    evaluators = [
        name for name, entry in trainer.extensions.items() if isinstance(entry.extension, Evaluator)
    ]
    extensions = {
        name: state for name, state in own["trainer"]["extensions"].items() if name not in evaluators
    }
    # A new rank with rank 0's streams would repeat its draws.
    random = own["trainer"]["random"] if group.rank < saved_ranks else get_random_state()
    loader = _at_epochs_start(own["loader"]["state"], trainer.updater.dataloader)
    return {
        "gradients": {},
        "loader": {"position": 0, "state": loader, "random_at_start": None},
        "trainer": {**own["trainer"], "extensions": extensions, "random": random},
    }


def _at_epochs_start(saved: Any, loader: object) -> Any:
    if not isinstance(loader, DataLoader) or not isinstance(saved, dict) or "sampler_epoch" not in saved:
        return None
    counters = {name: saved[name] for name in ("key", "epoch", "sampler_epoch") if saved[name] is not None}
    return {**loader.state_dict(), **counters, "position": 0}
