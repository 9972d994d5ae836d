"""Where a loader is in its run, and the saved form of that place."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainref.io.arguments import whole_number
from trainref.io.draws import derive_key

FORMAT = 1
_SAVED = ("key", "epoch", "position", "sampler_epoch", "shards")


@dataclass
class Progress:
    key: int  # with `epoch`, decides the order and every draw
    epoch: int = 0
    position: int = 0  # batches handed out in this epoch
    sampler_epoch: int | None = None  # the sampler's own counter as this epoch began, if it has one
    shards: int = 1  # how many workers share a stream in this epoch
    opened: bool = False  # whether this process has begun to read the epoch; not saved

    def epoch_key(self, purpose: str) -> int:
        return derive_key(self.key, self.epoch, purpose)

    def worker_seed(self) -> int:
        return self.epoch_key("workers") >> 32  # numpy.random.seed takes 32 bits

    def following_epoch(self) -> "Progress":
        return Progress(self.key, self.epoch + 1)


def to_state(progress: Progress, plan: Mapping[str, object]) -> dict[str, Any]:
    """`plan` holds what a position is only meaningful with: the dataset's length, the batch size, ..."""
    return {"format": FORMAT, **{name: getattr(progress, name) for name in _SAVED}, **plan}


def from_state(state: Mapping[str, Any], plan: Mapping[str, object]) -> Progress:
    if not isinstance(state, Mapping):
        raise TypeError(f"a loader state must be a dict, found {type(state).__name__}")
    if state.get("format", FORMAT) != FORMAT:
        raise ValueError(f"loader state has format {state['format']!r}, but this trainref reads {FORMAT}")
    if missing := [name for name in ("format", *_SAVED) if name not in state]:
        raise ValueError(f"not a loader state: it lacks {', '.join(missing)}")
    differences = [
        f"{name} is {state.get(name)!r} in the state and {value!r} here"
        for name, value in plan.items()
        if state.get(name) != value
    ]
    if differences:
        raise ValueError(f"the state is from another loader: {'; '.join(differences)}")

    def number(name: str, least: int = 0) -> int:
        return whole_number(f"the loader state's {name}", state[name], least)

    sampler_epoch = None if state["sampler_epoch"] is None else number("sampler_epoch")
    return Progress(number("key"), number("epoch"), number("position"), sampler_epoch, number("shards", 1))
