"""Capturing a layer for a file: with free sizes, with no Python left, and with only what its outputs need."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from trainref import autograd
from trainref.distributed import DataParallel
from trainref.jit.capture import Capture, Feed, capture, feed_names
from trainref.jit.static_function import Specs, StaticFunction, as_specs, python_of
from trainref.jit.trees import flatten
from trainref.nn import Layer
from trainref.ops.elementwise import TO_DEVICE
from trainref.static import InputSpec, Program
from trainref.static.input_spec import example_of
from trainref.static.pruning import pruned
from trainref.static.replay import replay
from trainref.tensor import Tensor
from trainref.tensor.capturing import CaptureError

# Other sizes than those of the capture, at which a program with free sizes must run too.
_OTHER_FREE_SIZES = (3, 4), (3, 2)


def inner_layer(layer: object) -> Layer:
    if not isinstance(layer, Layer):
        raise TypeError(f"expected a Layer, found {type(layer).__name__}")
    return layer._layers if isinstance(layer, DataParallel) else layer


def export(layer: Layer, input_spec: Specs | None, training: bool = False) -> Capture:
    """The layer in one mode. Its program has all feeds, whether or not this mode uses them."""
    input_spec = _own_specs(layer) if input_spec is None else input_spec
    specs, function = as_specs(input_spec), python_of(layer.forward)
    examples = [each.array if isinstance(each, Tensor) else example_of(each) for each in input_spec]
    arguments = flatten((tuple(map(Tensor, examples)), {}), [])
    names = [spec.name or name for spec, name in zip(specs, feed_names(function, arguments), strict=True)]
    feeds = [
        Feed(name, each, spec.shape, True) for name, each, spec in zip(names, examples, specs, strict=True)
    ]
    with _in_mode(layer, training):
        captured = capture(function, layer, arguments, feeds, is_portable=True)
    program = pruned(captured.program, captured.program.fetch_names, as_eager=True)
    if not program.fetch_names:
        raise ValueError("the layer returns no tensor, so there is nothing to export")
    if any(step.operator == TO_DEVICE.name for step in program.steps):
        raise CaptureError("a program that moves tensors between devices cannot be exported")
    unused = [name for name in names if name not in program.feed_names]
    program.feed_names = names
    program.variables.update({name: captured.program.variables[name] for name in unused})
    if any(None in spec.shape for spec in specs):
        _try_other_sizes(program, specs)
    return dataclasses.replace(captured, program=program)


def refuse_unused_inputs(*programs: Program) -> None:
    """Raise for an input that none of these programs of one layer uses."""
    used = {name for program in programs for step in program.steps for name in step.reads()}
    used.update(*(program.fetch_names for program in programs))
    if unused := [name for name in programs[0].feed_names if name not in used]:
        raise ValueError(
            f"no output depends on the inputs {unused}; take them out of forward() and input_spec"
        )


def _own_specs(layer: Layer) -> Specs:
    forward = layer.forward
    if isinstance(forward, StaticFunction) and forward.input_spec is not None:
        return forward.input_spec
    raise ValueError("input_spec is missing: give a static.InputSpec, or an example tensor, for each input")


@contextmanager
def _in_mode(layer: Layer, training: bool) -> Iterator[None]:
    """Also record gradients, so that a step is marked no_grad only where the captured code says so."""
    outer, autograd.mode.no_grad_depth = autograd.mode.no_grad_depth, 0
    modes = [(each, each.training) for each in layer.sublayers(include_self=True)]
    try:
        layer.train() if training else layer.eval()
        yield
    finally:
        autograd.mode.no_grad_depth = outer
        for each, mode in modes:
            each.training = mode


def _try_other_sizes(program: Program, specs: list[InputSpec]) -> None:
    """Raise now, and not where the file is used, if the code has fixed a size that is meant to be free."""

    def run(*inputs: Tensor) -> list[Tensor]:
        return replay(program, program.state | dict(zip(program.feed_names, inputs, strict=True)))

    problems = []
    for sizes in _OTHER_FREE_SIZES:
        examples = [example_of(spec, sizes) for spec in specs]
        feeds = [
            Feed(name, each, each.shape, False)
            for name, each in zip(program.feed_names, examples, strict=True)
        ]
        try:
            capture(
                run, None, flatten((tuple(map(Tensor, examples)), {}), []), feeds
            )  # which changes nothing
        except (ValueError, IndexError) as error:
            problems.append(f"with the shapes {[list(each.shape) for each in examples]}, {error}")
        else:
            return
    raise CaptureError(f"a size that input_spec leaves free is not: {problems[0]}")
