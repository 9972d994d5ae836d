"""Capturing one call as a program, and refusing code that does more than the program would."""

import inspect
import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainref import rng
from trainref.device import Array
from trainref.jit.trees import TENSOR, Outline, flatten, unflatten
from trainref.nn import Layer
from trainref.static.program import Program, Shape, mapped
from trainref.static.recorder import Recorder
from trainref.tensor import Tensor
from trainref.tensor.capturing import CaptureError
from trainref.tensor.number import Number

# The attribute in which a layer keeps the captures of its decorated methods.
STATIC_METHODS = "_static_methods"


class Feed(NamedTuple):
    name: str
    example: Array
    shape: Shape
    wants_gradient: bool


@dataclass
class Capture:
    program: Program
    results: Outline
    # The attributes of each layer that took part, as they were.
    layers: dict[Layer, dict[str, Any]]


def capture(
    function: Callable[..., Any],
    owner: Layer | None,
    arguments: Outline,
    feeds: Sequence[Feed],
    is_portable: bool = False,
) -> Capture:
    """Call `function` on `arguments`, an outline of (args, kwargs), with a symbol for each feed."""
    names = (
        {}
        if owner is None
        else {tensor: name for name, tensor in owner._named_members(Tensor, "", deep=True)}
    )
    recorder, streams = Recorder(Program(), names, is_portable), _Streams()
    layers: dict[Layer, dict[str, Any]] = {}

    def note(layer: Layer) -> None:
        for each in [] if layer in layers else layer.sublayers(include_self=True):
            layers.setdefault(each, dict(vars(each)))

    recorder.on_layer, recorder.on_draw = note, streams.allowed_draw
    if owner is not None:
        note(owner)
    try:
        with recorder.recording(), np.errstate(all="ignore"):
            args, kwargs = unflatten(arguments, (recorder.add_feed(*feed) for feed in feeds))
            mapped((*args, *kwargs.values()), Layer, note)
            outputs: list[Tensor] = []
            results = flatten(mapped(function(*args, **kwargs), Number, int), outputs)
            recorder.program.fetch_names = [recorder.name_of(output) for output in outputs]
        streams.check()
    finally:
        streams.restore()
        changed = [name for layer, attributes in layers.items() for name in _put_back(layer, attributes)]
    if changed:
        raise CaptureError(
            f"the captured code sets {', '.join(changed)}, which a program would not do again. Keep such "
            "state in a buffer, changed in place; if it is set only once, call the layer before capturing it."
        )
    return Capture(recorder.program, results, layers)


def feed_names(function: Callable[..., Any], arguments: Outline) -> list[str]:
    """A name for each tensor in (args, kwargs), after the parameter that it is passed to."""
    (_, _, positional), (_, keywords, by_keyword) = arguments[2]
    parameters = inspect.signature(function).parameters.values()
    named = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    labels = [*named, *(f"input_{number}" for number in range(len(named), len(positional)))][
        : len(positional)
    ]
    names: list[str] = []
    for label, outline in zip([*labels, *keywords], [*positional, *by_keyword], strict=True):
        names += [label] if outline is TENSOR else [f"{label}_{number}" for number in range(_count(outline))]
    return names


def changed_attributes(layer: Layer, attributes: dict[str, Any]) -> list[str]:
    now = vars(layer)
    return [
        name
        for name in {**attributes, **now}
        if name != STATIC_METHODS and not _is_same(attributes.get(name, now), now.get(name, attributes))
    ]


def _is_same(first: object, second: object) -> bool:
    is_plain = type(first) is type(second) and isinstance(first, int | float | str)
    return first is second or (is_plain and first == second)


def _put_back(layer: Layer, attributes: dict[str, Any]) -> list[str]:
    changed = changed_attributes(layer, attributes)
    if changed:
        vars(layer).clear()
        vars(layer).update(attributes)
    return [f"{type(layer).__name__}.{name}" for name in changed]


def _count(outline: Outline) -> int:
    return 1 if outline is TENSOR else sum(map(_count, outline[2] or ()))


class _Streams:
    """The global random streams. A capture leaves them as they were; only recorded draws may move them."""

    def __init__(self) -> None:
        self._first = self._expected = self._states()

    @contextmanager
    def allowed_draw(self) -> Iterator[None]:
        self.check()
        yield
        self._expected = self._states()

    def check(self) -> None:
        for name, state in self._states().items():
            if pickle.dumps(state) != pickle.dumps(self._expected[name]):
                raise CaptureError(
                    f"the captured code uses {name}, and a program would repeat this run's values for ever. "
                    "Draw with trainref.rand() and the like, and seed outside the captured code."
                )

    def restore(self) -> None:
        rng.set_rng_state(self._first["trainref.seed"])
        random.setstate(self._first["Python's random"])
        np.random.set_state(self._first["numpy.random"])

    def _states(self) -> dict[str, Any]:
        return {
            "trainref.seed": rng.get_rng_state(),
            "Python's random": random.getstate(),
            "numpy.random": np.random.get_state(legacy=False),
        }
