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
from trainref.jit.changes import refuse_changes, take_appended, take_back
from trainref.jit.guards import Guards
from trainref.jit.tracer import Tracer
from trainref.jit.trees import TENSOR, Outline, flatten, flatten_call, plain_values, unflatten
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
    # The lists that each run appends to, with the outline of those items. Their tensors are fetched last.
    appended: list[tuple[list[Any], Outline]]
    guards: Guards
    # The name of what makes the program right only for the call that it was captured at, if anything does.
    unrepeatable: str | None
    # All that the code has come across, whether or not the program computes with them.
    tensors: list[Tensor]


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
    tracer = Tracer()
    around, recorder.on_py_layer = tracer.surroundings, tracer.rehearsing
    around.add(function, getattr(function, "__name__", type(function).__name__))
    if not inspect.ismethod(function):
        around.escape(function)
    for label, outline in _labelled(function, arguments):
        around.escape(*(around.add(each, label) for each in plain_values(outline)))
    try:
        with _guarded_streams() as recorder.on_draw, recorder.recording(), np.errstate(all="ignore"):
            symbols = {
                feed.name: recorder.add_feed(*feed) for feed in {each.name: each for each in feeds}.values()
            }
            inputs = [symbols[feed.name] for feed in feeds]
            args, kwargs = unflatten(arguments, iter(inputs))
            with tracer.following():
                returned = function(*args, **kwargs)
            outputs: list[Tensor] = []
            results = flatten(mapped(returned, Number, int), outputs)
            logs = take_appended(around)
            appended = [] if is_portable else [(log.target, flatten(log.items, outputs)) for log in logs]
            recorder.program.fetch_names = [recorder.name_of(output) for output in outputs]
            left: list[Tensor] = []
            if flatten_call(args, kwargs, left) != arguments or [*map(id, left)] != [*map(id, inputs)]:
                raise CaptureError(
                    "the captured code sets an item of an argument, which a program would not do again. "
                    "Return the new value."
                )
        recorder.release_constants()
        refuse_changes(around, is_portable)
        recorder.check_flags()
        state = recorder.program.state.values()
        if not {tensor.grad for tensor in (*state, *around.tensors)}.isdisjoint(state):
            raise CaptureError(
                "the captured code reads a tensor's grad, which is another tensor after each backward()"
            )
    except BaseException:
        take_back(around)
        raise
    guards = Guards(around.guards.values())
    unrepeatable = next(iter(around.sources + around.unwatched), guards.first_changed())
    return Capture(recorder.program, results, appended, guards, unrepeatable, around.tensors)


def feed_names(function: Callable[..., Any], arguments: Outline) -> list[str]:
    """A name for each tensor in (args, kwargs), after the parameter that it is passed to."""
    names: list[str] = []
    for label, outline in _labelled(function, arguments):
        names += [label] if outline is TENSOR else [f"{label}_{number}" for number in range(_count(outline))]
    return names


def _labelled(function: Callable[..., Any], arguments: Outline) -> Iterator[tuple[str, Outline]]:
    (_, _, positional), (_, keywords, by_keyword) = arguments[2]
    parameters = inspect.signature(function).parameters.values()
    named = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    labels = [*named, *(f"input_{number}" for number in range(len(named), len(positional)))][
        : len(positional)
    ]
    return zip([*labels, *keywords], [*positional, *by_keyword], strict=True)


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
