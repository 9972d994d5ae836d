"""A loader's position in its run, and the state dict that holds it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainref.arguments import check_type, integer
from trainref.distributed import get_world_size
from trainref.generators.seeding import derive_key
from trainref.io.partition import EarlierStages, Stage
from trainref.io.shuffle_buffer import StreamPosition

# The keys that each format adds to the first. A state has the lowest format that can hold it, so that older
# readers take what they can resume and no more.
_FORMATS = {1: (), 2: ("earlier",), 3: ("stream", "shard_names")}
_SAVED = ("key", "epoch", "position", "sampler_epoch", "shards")


@dataclass
class EpochProgress:
    key: int  # with `epoch`, it seeds the order and every random draw
    epoch: int = 0
    position: int = 0  # batches yielded in this epoch, including earlier stages
    sampler_epoch: int | None = None  # the sampler's own counter as this epoch began, if it has one
    shards: int = 1  # how many workers share a stream in this epoch
    earlier: EarlierStages | None = None  # if the number of ranks has changed in this epoch
    generators: dict[str, str] | None = None  # the sampler's generator states when this epoch began
    checksum: int | None = None  # of the indices yielded so far, for a custom sampler
    stream: StreamPosition | None = None  # in a ShardedStream, once it has yielded a batch
    # The rest is not saved.
    opened: bool = False  # whether this process has begun to read the epoch
    may_be_empty: bool = False  # if no batch is left, yield an empty epoch instead of starting the next

    def epoch_key(self, purpose: str) -> int:
        return derive_key(self.key, self.epoch, purpose)

    def worker_seed(self) -> int:
        return self.epoch_key("workers") >> 32  # numpy.random.seed takes 32 bits

    def following_epoch(self) -> "EpochProgress":
        return EpochProgress(self.key, self.epoch + 1)


def to_state(progress: EpochProgress, config: Mapping[str, object]) -> dict[str, Any]:
    """`config` holds the settings that the position depends on, such as the dataset length and batch size."""
    place = {name: getattr(progress, name) for name in _SAVED}
    state = {"format": 1, **place, **config, "world_size": get_world_size()}
    if progress.generators:
        state["generators"] = dict(progress.generators)
    if progress.checksum is not None:
        state["checksum"] = progress.checksum
    if (earlier := progress.earlier) is not None:
        stages = [stage._asdict() for stage in earlier.stages]
        state |= {"format": 2, "earlier": {"length": earlier.length, "seed": earlier.seed, "stages": stages}}
    if config["dataset_kind"] == "sharded":
        state |= {"format": 3, "stream": progress.stream and progress.stream.to_state()}
    return state


def from_state(state: Mapping[str, Any]) -> EpochProgress:
    check_type("a loader state", state, Mapping)
    version = state.get("format", 1)
    if version not in tuple(_FORMATS):
        raise ValueError(f"loader state has format {version!r}, but this trainref reads 1 to {max(_FORMATS)}")
    if missing := [name for name in ("format", *_SAVED, *_FORMATS[version]) if name not in state]:
        raise ValueError(f"not a loader state: it lacks {', '.join(missing)}")
    position = _number(state, "position")
    return EpochProgress(
        _number(state, "key"),
        _number(state, "epoch"),
        position,
        _number_or_none(state, "sampler_epoch"),
        _number(state, "shards", 1),
        _earlier_stages(state["earlier"], position) if version == 2 else None,
        dict(state.get("generators", {})) or None,
        _number(state, "checksum") if "checksum" in state else None,
        StreamPosition.from_state(state["stream"], len(state["shard_names"]))
        if version == 3 and position
        else None,
    )


def check_config(state: Mapping[str, Any], config: Mapping[str, object], names: Iterable[str] = ()) -> None:
    """Raise if the state differs from `config` in the entries `names`, or by default in any entry."""
    differences = [
        difference(name, state.get(name), config.get(name), "in the state", "here")
        for name in names or config
        if state.get(name) != config.get(name)
    ]
    if differences:
        raise ValueError(f"the state is from another loader: {'; '.join(differences)}")


def difference(name: str, one: object, other: object, *places: str) -> str:
    """Show both values, each with its place. Of two lists, show only where they first differ."""
    if isinstance(one, list) and isinstance(other, list):
        for index, (item, other_item) in enumerate(zip(one, other, strict=False)):
            if item != other_item:
                return difference(f"{name}[{index}]", item, other_item, *places)
        return difference(f"the length of {name}", len(one), len(other), *places)
    return f"{name} is {one!r} {places[0]} and {other!r} {places[1]}"


def _earlier_stages(saved: Any, position: int) -> EarlierStages:
    try:
        stages = tuple(
            Stage(
                _number_or_none(each, "num_replicas", 1),
                _number(each, "batch_size", 1),
                _number(each, "batches"),
            )
            for each in saved["stages"]
        )
        earlier = EarlierStages(_number(saved, "length"), _number_or_none(saved, "seed"), stages)
    except KeyError as error:
        raise ValueError(f"not a loader state: its earlier stages lack {error}") from None
    if not 0 < earlier.batches <= position:
        raise ValueError(f"the state is at batch {position}, but its earlier stages have {earlier.batches}")
    return earlier


def _number(state: Mapping[str, Any], name: str, low: int = 0) -> int:
    return integer(f"the loader state's {name}", state[name], low)


def _number_or_none(state: Mapping[str, Any], name: str, low: int = 0) -> int | None:
    return None if state[name] is None else _number(state, name, low)
