"""Where a loader is in its run, and the saved form of that place."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from trainref.distributed import get_world_size
from trainref.io.arguments import whole_number
from trainref.io.dealing import EarlierStages, Stage
from trainref.io.draws import derive_key

# Format 2 adds "earlier". Only a state that has it says 2, as a reader of format 1 would resume it wrongly.
FORMATS = (1, 2)
_SAVED = ("key", "epoch", "position", "sampler_epoch", "shards")


@dataclass
class Progress:
    key: int  # with `epoch`, decides the order and every draw
    epoch: int = 0
    position: int = 0  # batches handed out in this epoch, those of earlier stages included
    sampler_epoch: int | None = None  # the sampler's own counter as this epoch began, if it has one
    shards: int = 1  # how many workers share a stream in this epoch
    earlier: EarlierStages | None = None  # if the number of ranks has changed in this epoch
    generators: dict[str, str] | None = None  # the states that the order depends on, as this epoch began
    checksum: int | None = None  # of the indices handed out, for a user's sampler
    # The rest is not saved.
    opened: bool = False  # whether this process has begun to read the epoch
    may_be_empty: bool = False  # if no batch is left, whether to yield none instead of the next epoch's

    def epoch_key(self, purpose: str) -> int:
        return derive_key(self.key, self.epoch, purpose)

    def worker_seed(self) -> int:
        return self.epoch_key("workers") >> 32  # numpy.random.seed takes 32 bits

    def following_epoch(self) -> "Progress":
        return Progress(self.key, self.epoch + 1)


def to_state(progress: Progress, plan: Mapping[str, object]) -> dict[str, Any]:
    """`plan` holds what a position is only meaningful with: the dataset's length, the batch size, ..."""
    place = {name: getattr(progress, name) for name in _SAVED}
    state = {"format": 1, **place, **plan, "world_size": get_world_size()}
    if progress.generators:
        state["generators"] = dict(progress.generators)
    if progress.checksum is not None:
        state["checksum"] = progress.checksum
    if (earlier := progress.earlier) is not None:
        stages = [stage._asdict() for stage in earlier.stages]
        state |= {"format": 2, "earlier": {"length": earlier.length, "seed": earlier.seed, "stages": stages}}
    return state


def from_state(state: Mapping[str, Any]) -> Progress:
    if not isinstance(state, Mapping):
        raise TypeError(f"a loader state must be a dict, found {type(state).__name__}")
    if state.get("format", 1) not in FORMATS:
        raise ValueError(f"loader state has format {state['format']!r}, but this trainref reads 1 and 2")
    has_earlier = state.get("format") == 2
    if missing := [name for name in ("format", *_SAVED, *["earlier"] * has_earlier) if name not in state]:
        raise ValueError(f"not a loader state: it lacks {', '.join(missing)}")
    position = _number(state, "position")
    return Progress(
        _number(state, "key"),
        _number(state, "epoch"),
        position,
        _number_or_none(state, "sampler_epoch"),
        _number(state, "shards", least=1),
        _earlier_stages(state["earlier"], position) if has_earlier else None,
        dict(state.get("generators", {})) or None,
        _number(state, "checksum") if "checksum" in state else None,
    )


def check_plan(state: Mapping[str, Any], plan: Mapping[str, object], names: Iterable[str] = ()) -> None:
    """Refuse a state that differs from `plan` in these entries, or in any if none is named."""
    differences = [
        f"{name} is {state.get(name)!r} in the state and {plan.get(name)!r} here"
        for name in names or plan
        if state.get(name) != plan.get(name)
    ]
    if differences:
        raise ValueError(f"the state is from another loader: {'; '.join(differences)}")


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


def _number(state: Mapping[str, Any], name: str, least: int = 0) -> int:
    return whole_number(f"the loader state's {name}", state[name], least)


def _number_or_none(state: Mapping[str, Any], name: str, least: int = 0) -> int | None:
    return None if state[name] is None else _number(state, name, least)
