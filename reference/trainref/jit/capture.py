"""Captures one call as a program, and rejects code that does more than the program would."""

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
from trainref.jit.deferred import DeferredCalls
from trainref.jit.pytree import TENSOR, TreeSpec, flatten, flatten_call, plain_values, unflatten
from trainref.jit.tracing.guard_builder import GuardBuilder
from trainref.jit.tracing.guards import Guards
from trainref.jit.tracing.side_effects import refuse_changes, take_appended, undo_changes
from trainref.jit.tracing.tracer import Tracer
from trainref.nn import Layer
from trainref.static.program import Program, Shape, mapped
from trainref.static.recorder import Recorder
from trainref.tensor import Tensor
from trainref.tensor.capturing import CaptureError, NeedsEagerError
from trainref.tensor.sym_int import SymInt


class Feed(NamedTuple):
    name: str
    example: Array
    shape: Shape
    wants_gradient: bool


@dataclass
class Capture:
    program: Program
    results: TreeSpec
    # The lists that each run appends to, with the tree spec of those items. Their tensors are fetched last.
    appended: list[tuple[list[Any], TreeSpec]]
    guards: Guards
    # The name of what makes the program right only for the call that it was captured at, if anything does.
    unrepeatable: str | None
    # All that the code has come across, whether or not the program computes with them.
    tensors: list[Tensor]


def capture(
    function: Callable[..., Any],
    owner: Layer | None,
    arguments: TreeSpec,
    feeds: Sequence[Feed],
    is_portable: bool = False,
) -> Capture:
    """Call `function` on `arguments`, a tree spec of (args, kwargs). Feeds of one name are one symbol."""
    members = () if owner is None else owner._named_members(Tensor, "", deep=True)
    recorder = Recorder(Program(), {tensor: name for name, tensor in members}, is_portable)
    tracer = Tracer()
    builder, recorder.on_py_layer = tracer.builder, tracer.isolating
    calls = DeferredCalls(builder, recorder.program)
    recorder.on_call = None if is_portable else calls.add
    builder.add(function, getattr(function, "__name__", type(function).__name__))
    if not inspect.ismethod(function):
        builder.escape(function)
    for label, tree in _labelled(function, arguments):
        builder.escape(*(builder.add(each, label) for each in plain_values(tree)))
    try:
        with _guarded_generators() as recorder.on_draw, recorder.recording(), np.errstate(all="ignore"):
            unique_feeds = {feed.name: feed for feed in feeds}
            symbols = {name: recorder.add_feed(*feed) for name, feed in unique_feeds.items()}
            inputs = [symbols[feed.name] for feed in feeds]
            args, kwargs = unflatten(arguments, iter(inputs))
            try:
                with tracer.following():
                    returned = function(*args, **kwargs)
            except Exception:
                calls.check()  # the code may have tripped over a gradient that is not there yet
                raise
            calls.check()
            outputs: list[Tensor] = []
            results = flatten(mapped(returned, SymInt, int), outputs)
            lists = take_appended(builder)
            appended = [] if is_portable else [(each.target, flatten(each.items, outputs)) for each in lists]
            recorder.program.fetch_names = [recorder.name_of(output) for output in outputs]
            left: list[Tensor] = []
            if flatten_call(args, kwargs, left) != arguments or [*map(id, left)] != [*map(id, inputs)]:
                raise CaptureError(
                    "the captured code sets an item of an argument, which a program would not do again. "
                    "Return the new value."
                )
        recorder.release_constants()
        refuse_changes(builder, is_portable)
        recorder.check_flags()
        state = recorder.program.state.values()
        if not {tensor.grad for tensor in (*state, *builder.tensors)}.isdisjoint(state):
            raise CaptureError("the captured code reads a tensor's grad, which each backward() replaces")
    except NeedsEagerError as error:
        _undo_for_eager_run(builder, error)
        raise
    except BaseException:
        undo_changes(builder)
        raise
    guards = Guards(builder.guards.values())
    unrepeatable = next(iter(builder.random_sources + builder.unguarded), guards.first_changed())
    return Capture(recorder.program, results, appended, guards, unrepeatable, builder.tensors)


def _undo_for_eager_run(builder: GuardBuilder, error: NeedsEagerError) -> None:
    undo_changes(builder)
    for tensor, flag in builder.set_flags.items():
        tensor.stop_gradient = flag
    if lasting := builder.random_sources + builder.unguarded:
        raise CaptureError(
            f"{error} cannot be captured in a program, and the code cannot run again eagerly, since it has "
            f"used {lasting[0]}. Do one of the two outside the captured code."
        ) from None


def feed_names(function: Callable[..., Any], arguments: TreeSpec) -> list[str]:
    """A name for each tensor in (args, kwargs), after the parameter that it is passed to."""
    names: list[str] = []
    for label, tree in _labelled(function, arguments):
        names += [label] if tree is TENSOR else [f"{label}_{number}" for number in range(_count(tree))]
    return names


def _labelled(function: Callable[..., Any], arguments: TreeSpec) -> Iterator[tuple[str, TreeSpec]]:
    (_, _, positional), (_, keywords, by_keyword) = arguments[2]
    parameters = inspect.signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    labels = [named[at] if at < len(named) else f"input_{at}" for at in range(len(positional))]
    return zip([*labels, *keywords], [*positional, *by_keyword], strict=True)


def _count(tree: TreeSpec) -> int:
    return 1 if tree is TENSOR else sum(map(_count, tree[2] or ()))


@contextmanager
def _guarded_generators() -> Iterator[Callable[[], AbstractContextManager[None]]]:
    """Raise for a random draw outside the context that this yields, and restore the global generators."""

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
                    "repeat this run's values forever. Draw with trainref.rand() and the like, and seed "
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
