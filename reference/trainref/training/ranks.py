"""Resumes all ranks from one snapshot. Rank 0 holds the folder, and offers its snapshots, the newest first.

A state is rank 0's, with what is specific to each other rank under "ranks". A sharded snapshot is read by all
ranks together. One that is a single file is read by rank 0, and sent whole.
"""

import warnings
from contextlib import suppress
from typing import NamedTuple

from trainref.device import current_device
from trainref.distributed.agreement import sendable
from trainref.distributed.environment import current_group
from trainref.serialization.errors import DamagedShardError
from trainref.serialization.frozen import with_tensors_on
from trainref.serialization.manifest import Manifest
from trainref.storage import Location
from trainref.training.rank_change import for_other_ranks
from trainref.training.sharded_resume import ShardedResume
from trainref.training.snapshot_folder import SnapshotFolder, State
from trainref.training.trainer import Trainer

_OFFER = "the resuming of a snapshot"


class Resumed(NamedTuple):
    state: State
    """This rank's."""
    is_finite: bool
    """Whether the save found all weights and moments finite. False if that is not known."""


def resume(trainer: Trainer, path: Location, folder: SnapshotFolder | None) -> Resumed | None:
    """Give each rank's updater its part of the newest good snapshot, if any, and return that part."""
    if folder is None:
        return _follow(trainer, path)
    group = current_group()
    own: Resumed | None = None
    others_await_offer = True

    def restore(snapshot: State | Manifest) -> None:
        nonlocal own, others_await_offer
        others_await_offer = False
        try:
            own = _restore(group.broadcast_object(_OFFER, snapshot), trainer, path)
        except DamagedShardError:
            others_await_offer = True
            raise
        others_await_offer = True

    try:
        warned = folder.resume(restore)
    except Exception as error:
        if others_await_offer:
            group.broadcast_object(_OFFER, sendable(error))
        raise
    group.broadcast_object(_OFFER, warned)
    return own


def _follow(trainer: Trainer, path: Location) -> Resumed | None:
    """Try what rank 0 offers, until it sends its error or its list of warnings."""
    own, nothing = None, object()
    while not isinstance(offer := current_group().broadcast_object(_OFFER, nothing), list):
        if isinstance(offer, Exception):
            raise offer
        assert isinstance(offer, dict | Manifest)
        with suppress(DamagedShardError):
            own = _restore(offer, trainer, path)
    for message in offer:
        warnings.warn(message, stacklevel=2)
    return own


def _restore(snapshot: State | Manifest, trainer: Trainer, path: Location) -> Resumed:
    group, updater = current_group(), trainer.updater
    if isinstance(snapshot, Manifest):
        sharded = ShardedResume(snapshot, path, trainer)
        own, saved = sharded.read(lambda first, part: _own_part(first, part, trainer))
        saved_ranks = len(snapshot.shards)
    else:
        sharded, saved = None, [snapshot, *snapshot.get("ranks", [])]
        saved_ranks = len(saved)
        own = _own_part(snapshot, saved[group.rank] if 0 < group.rank < saved_ranks else {}, trainer)
    if saved_ranks != group.size and "trainer" in own:
        own |= for_other_ranks(own, saved, trainer)
    if sharded is not None:
        sharded.finish(own)
    # Weights and moments are copied into place, so a GPU need not hold them twice.
    copied = {f"{name}_params" for name in updater.models} | {
        f"{name}_optimizer" for name in updater.optimizers
    }
    own = {
        key: value if key in copied else with_tensors_on(current_device(), value)
        for key, value in own.items()
    }
    updater.set_state_dict(own)
    group.barrier("the end of a resume")  # the folder is tidied only if every rank has accepted
    return Resumed(own, isinstance(snapshot, Manifest) and snapshot.is_finite)


def _own_part(first: State, part: State, trainer: Trainer) -> State:
    """Rank 0's state, overlaid with a rank's own part."""
    weights = [key for name in trainer.updater.models if (key := f"{name}_params") in first]
    own = {key: value for key, value in {**first, **part}.items() if key != "ranks"}
    own |= {key: {**first[key], **part.get(key, {})} for key in weights}
    for name, keys in part.get("trainer", {}).get("as_on_first_rank", {}).items():
        extension = first["trainer"]["extensions"][name]
        own["trainer"]["extensions"][name] |= {key: extension[key] for key in keys}
    return own
