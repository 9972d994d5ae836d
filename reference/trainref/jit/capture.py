"""Capturing one call as a program, and refusing code that does more than the program would."""

import inspect
import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trainref import rng
from trainref.device import Array
from trainref.jit.surroundings import changed_names, watcher_of
from trainref.jit.trees import TENSOR, Outline, flatten, unflatten
from trainref.nn import Layer
from trainref.static.program import Program, Shape, mapped
from trainref.static.recorder import Recorder
from trainref.tensor import Tensor
from trainref.tensor.capturing import CaptureError
from trainref.tensor.number import Number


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
    surroundings: dict[str, Any]


def capture(
    function: Callable[..., Any],
    owner: Layer | None,
    arguments: Outline,
    feeds: Sequence[Feed],
    is_portable: bool = False,
) -> Capture:
    """Call `function` on `arguments`, an outline of (args, kwargs). Feeds of one name are one symbol."""
    members = () if owner is None else owner._named_members(Tensor, "", deep=True)
    recorder = Recorder(Program(), {tensor: name for name, tensor in members}, is_portable)
    layers: dict[Layer, dict[str, Any]] = {}

    def note(layer: Layer) -> None:
        for each in [] if layer in layers else layer.sublayers(include_self=True):
            layers.setdefault(each, dict(vars(each)))

    watch = watcher_of(function)
    around = watch()
    mapped((owner, *around.values()), Layer, note)
    recorder.on_layer = note
    try:
        with _guarded_streams() as recorder.on_draw, recorder.recording(), np.errstate(all="ignore"):
            symbols = {
                feed.name: recorder.add_feed(*feed) for feed in {each.name: each for each in feeds}.values()
            }
            inputs = [symbols[feed.name] for feed in feeds]
            args, kwargs = unflatten(arguments, iter(inputs))
            mapped((*args, *kwargs.values()), Layer, note)
            outputs: list[Tensor] = []
            results = flatten(mapped(function(*args, **kwargs), Number, int), outputs)
            recorder.program.fetch_names = [recorder.name_of(output) for output in outputs]
            left: list[Tensor] = []
            is_intact = flatten((args, kwargs), left) == arguments and [*map(id, left)] == [*map(id, inputs)]
    finally:
        changed = [name for layer, attributes in layers.items() for name in _put_back(layer, attributes)]
    changed += changed_names(around, watch()) + ([] if is_intact else ["an item of an argument"])
    if changed:
        raise CaptureError(
            f"the captured code sets {', '.join(changed)}, which a program would not do again. Keep such "
            "state in a buffer, changed in place; if it is set only once, call the layer before capturing it."
        )
    recorder.check_flags()
    state = recorder.program.state.values()
    held = [
        *state,
        *(
            each
            for values in (around, *layers.values())
            for each in values.values()
            if isinstance(each, Tensor)
        ),
    ]
    if not {tensor.grad for tensor in held}.isdisjoint(state):
        raise CaptureError(
            "the captured code reads a tensor's grad, which is another tensor after each backward()"
        )
    return Capture(recorder.program, results, layers, around)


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


def _put_back(layer: Layer, attributes: dict[str, Any]) -> list[str]:
    changed = changed_names(attributes, vars(layer))
    if changed:
        vars(layer).clear()
        vars(layer).update(attributes)
    return [f"{type(layer).__name__}.{name}" for name in changed]


def _count(outline: Outline) -> int:
    return 1 if outline is TENSOR else sum(map(_count, outline[2] or ()))


@contextmanager
def _guarded_streams() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Inside, only what is done in the given context may draw. The global streams are left as they were."""

    def states() -> dict[str, Any]:
        numpy = np.random.get_state(legacy=False)
        return {
            "trainref.seed": rng.get_rng_state(),
            "Python's random": random.getstate(),
            "numpy.random": numpy,
        }

    def check() -> None:
        for name, state in states().items():
            if pickle.dumps(state) != pickle.dumps(expected[name]):
                raise CaptureError(
                    f"the captured code uses {name} (or another thread has just now), and a program would "
                    "repeat this run's values for ever. Draw with trainref.rand() and the like, and seed "
                    "outside the captured code."
                )

    @contextmanager
    def allowed_draw() -> Iterator[None]:
        check()
        yield
        expected.update(states())

    with rng.keyed():
        first, expected = states(), states()
        try:
            yield allowed_draw
            check()
        finally:
            if threading.active_count() == 1:  # or another thread's draws would come again
                random.setstate(first["Python's random"])
                np.random.set_state(first["numpy.random"])
