"""Captures a layer for a file: with dynamic sizes, without Python, and pruned to what its outputs need."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from trainref.arguments import check_type
from trainref.device import Array, current_device, device_of
from trainref.distributed import DataParallel
from trainref.jit.capture import Capture, Feed, capture, feed_names
from trainref.jit.pytree import flatten_call
from trainref.jit.static_function import Specs, StaticFunction, as_specs, python_of
from trainref.jit.translated_layer import TranslatedLayer
from trainref.nn import Layer
from trainref.nn.layer import restoring_modes
from trainref.ops.elementwise import TO_DEVICE
from trainref.static import InputSpec, Program
from trainref.static.input_spec import example_of
from trainref.static.pruning import pruned
from trainref.static.replay import replay
from trainref.tensor import Tensor, grad_mode
from trainref.tensor.capturing import CaptureError

# Tried in turn, for a dynamic first axis and for the others, since code may need a multiple or a minimum.
_EXAMPLE_SIZES = (
    *((2, 3), (3, 4), (3, 2), (4, 4), (6, 6)),
    *((2, 12), (3, 24), (12, 12), (24, 24), (2, 192), (3, 384)),
)


def inner_layer(layer: Layer) -> Layer:
    check_type("layer", layer, Layer)
    return layer._layers if isinstance(layer, DataParallel) else layer


def export(layer: Layer, input_spec: Specs | None, training: bool = False) -> Capture:
    """The layer in one mode. Its program has all feeds, whether or not this mode uses them."""
    input_spec = _own_specs(layer) if input_spec is None else input_spec
    specs, function = as_specs(input_spec), python_of(layer.forward)
    arguments = flatten_call((Tensor(np.zeros(0)),) * len(specs), {}, [])
    names = [spec.name or name for spec, name in zip(specs, feed_names(function, arguments), strict=True)]
    if len(set(names)) < len(names):
        raise ValueError(f"each input needs a name of its own, found {names}")
    device = next((device_of(each.array) for each in layer.parameters()), current_device())
    is_dynamic = any(None in spec.shape for spec in specs)

    def examples_at(sizes: tuple[int, int]) -> list[Array]:
        return [
            each.array if isinstance(each, Tensor) else example_of(each, device, sizes) for each in input_spec
        ]

    def capture_at(sizes: tuple[int, int]) -> Capture:
        parts = zip(names, examples_at(sizes), specs, strict=True)
        feeds = [Feed(name, example, spec.shape, True) for name, example, spec in parts]
        with _in_mode(layer, training):
            return capture(function, layer, arguments, feeds, is_portable=True)

    candidates = _EXAMPLE_SIZES if is_dynamic else _EXAMPLE_SIZES[:1]
    first_sizes, captured = _first_that_works(capture_at, candidates, examples_at)
    program = pruned(captured.program, captured.program.fetch_names, as_eager=True)
    if not program.fetch_names:
        raise ValueError("the layer returns no tensor, so there is nothing to export")
    if any(step.operator == TO_DEVICE.name for step in program.steps):
        raise CaptureError("a program that moves tensors between devices cannot be exported")
    unused = [name for name in names if name not in program.feed_names]
    program.feed_names = names
    program.variables.update({name: captured.program.variables[name] for name in unused})

    def run(*inputs: Tensor) -> list[Tensor]:
        return replay(program, program.state | dict(zip(names, inputs, strict=True)))

    def run_at(sizes: tuple[int, int]) -> Capture:
        feeds = [
            Feed(name, each, each.shape, False) for name, each in zip(names, examples_at(sizes), strict=True)
        ]
        return capture(run, None, arguments, feeds)  # as a capture, so that it changes nothing

    if is_dynamic:
        # Raise now, and not where the file is used, if the code has fixed a size that is meant to be dynamic.
        others = [each for each in _EXAMPLE_SIZES if each[0] != first_sizes[0] and each[1] != first_sizes[1]]
        try:
            _first_that_works(run_at, others, examples_at)
        except (ValueError, IndexError) as error:
            shapes = [list(each.shape) for each in examples_at(others[0])]
            raise CaptureError(
                f"the code fixes a dynamic size of input_spec: with the shapes {shapes}, {error}"
            ) from None
    return dataclasses.replace(captured, program=program)


def refuse_unused_inputs(*programs: Program) -> None:
    """Raise for an input that none of these programs of one layer uses."""
    used = {name for program in programs for step in program.steps for name in step.reads()}
    used.update(*(program.fetch_names for program in programs))
    if unused := [name for name in programs[0].feed_names if name not in used]:
        raise ValueError(
            f"no output depends on the inputs {unused}; remove them from forward() and input_spec"
        )


def _own_specs(layer: Layer) -> Specs:
    if isinstance(layer, TranslatedLayer):
        program = layer.program()
        feeds = [program.variables[name] for name in program.feed_names]
        return [InputSpec(each.shape, each.dtype, each.name) for each in feeds]
    forward = layer.forward
    if isinstance(forward, StaticFunction) and forward.input_spec is not None:
        return forward.input_spec
    raise ValueError("input_spec is missing: give a static.InputSpec, or an example tensor, for each input")


@contextmanager
def _in_mode(layer: Layer, training: bool) -> Iterator[None]:
    """Also record gradients, so that a step is marked no_grad only where the captured code says so."""
    outer, grad_mode.mode.no_grad_depth = grad_mode.mode.no_grad_depth, 0
    try:
        with restoring_modes(layer):
            layer.train() if training else layer.eval()
            yield
    finally:
        grad_mode.mode.no_grad_depth = outer


def _first_that_works(
    attempt: Callable[[tuple[int, int]], Capture],
    candidates: Sequence[tuple[int, int]],
    examples_at: Callable[[tuple[int, int]], list[Array]],
) -> tuple[tuple[int, int], Capture]:
    errors = []
    for sizes in candidates:
        try:
            return sizes, attempt(sizes)
        except (ValueError, IndexError) as error:
            errors.append(error)
    shapes = [list(each.shape) for each in examples_at(candidates[0])]
    errors[0].add_note(f"The inputs had the shapes {shapes}.")
    raise errors[0]
