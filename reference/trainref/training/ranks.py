"""One snapshot for all ranks: rank 0's state, and under "ranks" what is specific to each other rank.

Only rank 0 touches the folder. It writes once it has every rank's part, so each file holds the whole job.
"""

from trainref.device import current_device
from trainref.distributed.environment import current_group
from trainref.serialization import frozen_copy
from trainref.serialization.frozen import with_tensors_on
from trainref.training.rank_change import for_other_ranks
from trainref.training.snapshot_folder import SnapshotFolder, State
from trainref.training.trainer import Trainer


def gather_state(own: State, trainer: Trainer) -> State:
    """On rank 0, return the state with the other ranks' parts. All ranks call this."""
    group = current_group()
    if group.size == 1:
        return own
    part = frozen_copy(_unshared(own, trainer))() if group.rank else own
    parts = group.gather_object("a snapshot", part)[1:]
    if others := [part["iteration"] for part in parts if part["iteration"] != own["iteration"]]:
        raise RuntimeError(f"rank 0 saves iteration {own['iteration']}, but another rank is at {others[0]}")
    return {**own, "ranks": parts}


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


def resume(trainer: Trainer, folder: SnapshotFolder | None) -> State | None:
    """Give each rank's updater its part of the newest good snapshot, if any, and return that part."""
    group = current_group()
    own: State | None = None

    def restore(gathered: State | None) -> None:
        nonlocal own
        gathered = group.broadcast_object("the resuming of a snapshot", gathered)
        if gathered is not None:
            own = _own_part(gathered, trainer)
            trainer.updater.set_state_dict(own)
        group.barrier("the end of a resume")  # the folder is tidied only if every rank has accepted

    if folder is None or folder.resume(restore) is None:
        restore(None)
    return own


def _own_part(gathered: State, trainer: Trainer) -> State:
    group, updater = current_group(), trainer.updater
    parts: list[State] = [{}, *gathered.get("ranks", [])]
    part = parts[group.rank] if group.rank < len(parts) else {}
    weights = [key for name in updater.models if (key := f"{name}_params") in gathered]
    own = {key: value for key, value in {**gathered, **part}.items() if key != "ranks"}
    own |= {key: {**gathered[key], **part.get(key, {})} for key in weights}
    for name, keys in part.get("trainer", {}).get("as_on_first_rank", {}).items():
        first = gathered["trainer"]["extensions"][name]
        own["trainer"]["extensions"][name] |= {key: first[key] for key in keys}
    if len(parts) != group.size and "trainer" in own:
        own |= for_other_ranks(own, [gathered, *parts[1:]], trainer)
    # Weights and moments are copied into place, so a GPU need not hold them twice.
    copied = {*weights, *(f"{name}_optimizer" for name in updater.optimizers)}
    return {
        key: value if key in copied else with_tensors_on(current_device(), value)
        for key, value in own.items()
    }
