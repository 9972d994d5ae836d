"""`to_static` captures a function, and runs the program for as long as its guards hold."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, TypeVar, overload

from trainref.device import current_device
from trainref.distributed import DataParallel
from trainref.jit.capture import Capture, Feed, capture, feed_names
from trainref.jit.pytree import TreeSpec, flatten, flatten_call, plain_values, unflatten
from trainref.jit.segments import SegmentedProgram, Workspaces, new_workspaces
from trainref.jit.tracing.attributes import attribute_names, own_attribute
from trainref.nn import Layer
from trainref.static import InputSpec, Program, Variable
from trainref.static.pruning import pruned
from trainref.static.replay import check_fits
from trainref.tensor import Parameter, Tensor, autocast, capturing, is_grad_enabled
from trainref.tensor.grad_mode import mode

_Layer = TypeVar("_Layer", bound=Layer)
Specs = Sequence[InputSpec | Tensor]

# The oldest captures are dropped beyond these counts: of kinds of arguments, and of Python's states.
_MAX_SIGNATURES = 256
_MAX_CAPTURES = 4
# A capture costs many eager calls. After so many calls in a row that no program fits, few calls try one.
_MAX_MISSES = 8
_RETRY_EVERY = 64

logger = logging.getLogger(__name__)


def _kinds(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """All that captured code can ask of these tensors."""
    return tuple(
        [(each.array.shape, each.array.dtype, type(each.array), each.stop_gradient) for each in tensors]
    )


class _CacheEntry:
    def __init__(self, captured: Capture, workspaces: Workspaces) -> None:
        self.full_program = captured.program
        self._program = pruned(self.full_program, self.full_program.fetch_names, as_eager=True)
        self._results, self._appended, self._guards = captured.results, captured.appended, captured.guards
        self._unrepeatable = captured.unrepeatable
        self._state = list(self._program.state.values())
        self._names = [*self.full_program.feed_names, *self._program.state]
        self._tensors = [*dict.fromkeys([*self._state, *captured.tensors])]
        self._kinds = _kinds(self._tensors)
        self._segmented = SegmentedProgram(self._program, workspaces)

    def is_current(self) -> bool:
        return self._unrepeatable is None and self._guards.hold() and _kinds(self._tensors) == self._kinds

    def miss_reason(self) -> str:
        return self._unrepeatable or self._guards.first_changed() or "a weight's shape or stop_gradient"

    def run(self, inputs: list[Tensor]) -> Any:
        remaining = iter(self._segmented.run(dict(zip(self._names, inputs + self._state, strict=True))))
        results = unflatten(self._results, remaining)
        for target, items in self._appended:
            target += unflatten(items, remaining)
        return results


class _Methods:
    """An object's decorated methods, with their captures. A copy of the object starts without any."""

    def __init__(self, owner: object = None) -> None:
        self.owner = owner
        self.bound: dict[StaticFunction, StaticFunction] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Methods, ()


class StaticFunction:
    """`dygraph_function` is the original Python function."""

    def __init__(self, function: Callable[..., Any], input_spec: Specs | None = None) -> None:
        functools.update_wrapper(self, function, updated=())
        self.dygraph_function = function
        self.input_spec = input_spec
        self._captures: dict[Any, list[_CacheEntry]] = {}
        self._latest: _CacheEntry | None = None
        # For each signature, the calls in a row that no program has fitted.
        self._misses: dict[Any, int] = {}
        self._has_warned = False
        self._workspaces = new_workspaces()

    @property
    def main_program(self) -> Program:
        """The program of the latest call."""
        if self._latest is None:
            raise RuntimeError("there is no program yet; call the layer once")
        return self._latest.full_program

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if capturing.current.recorder is not None:
            return self.dygraph_function(*args, **kwargs)
        inputs: list[Tensor] = []
        arguments = flatten_call(args, kwargs, inputs)
        # A tensor that is passed twice is one feed.
        firsts: dict[Tensor, int] = {}
        repeats = tuple([firsts.setdefault(tensor, position) for position, tensor in enumerate(inputs)])
        modes = current_device(), is_grad_enabled(), autocast.current.policy, mode.scaler
        signature = arguments, repeats, _kinds(inputs), modes
        captured: _CacheEntry | None
        for captured in self._captures.get(signature, ()):
            if captured.is_current():
                if self._misses:
                    self._misses.pop(signature, None)
                break
        else:
            misses = self._misses[signature] = self._misses.get(signature, 0) + 1
            if misses > _MAX_MISSES and misses % _RETRY_EVERY and signature in self._captures:
                return self._run_eagerly(arguments, inputs, self._captures[signature])
            try:
                captured = self._capture(arguments, inputs, repeats)
            except capturing.NeedsEagerError as error:
                self._warn("%s runs eagerly, because of %s. Capture only its forward pass.", str(error))
                self._misses[signature] = max(misses, _MAX_MISSES)
                self._remember(signature, [])
                captured = None
            except BaseException:
                self._misses.pop(signature, None)
                raise
            if captured is None:
                return self._run_eagerly(arguments, inputs, [])
            self._remember(signature, [captured])
        self._latest = captured
        return captured.run([*firsts])

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        """As a decorated method, it gives each instance captures of its own."""
        if instance is None:
            return self
        if capturing.current.recorder is not None:
            return MethodType(self.dygraph_function, instance)
        methods = vars(instance).get("_static_methods")
        if methods is None or methods.owner is not instance:
            methods = vars(instance)["_static_methods"] = _Methods(instance)
        if self not in methods.bound:
            methods.bound[self] = StaticFunction(MethodType(self.dygraph_function, instance), self.input_spec)
        return methods.bound[self]

    def _for_copy(self, original: Layer, copy: Layer) -> StaticFunction:
        """What `Layer.__copy__` puts in this one's place."""
        function = self.dygraph_function
        if isinstance(function, MethodType) and function.__self__ is original:
            return StaticFunction(MethodType(function.__func__, copy), self.input_spec)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy captures its own tensors."""
        function = self.dygraph_function
        owner = getattr(function, "__self__", None)
        # A method is pickled by its own name, which that of a decorator's wrapper need not be.
        if isinstance(owner, Layer) and function == MethodType(python_of(type(owner).forward), owner):
            return _captured_forward, (owner, self.input_spec)
        return to_static, (function, self.input_spec)

    def _remember(self, signature: Any, new: list[_CacheEntry]) -> None:
        self._captures[signature] = [*new, *self._captures.pop(signature, [])][:_MAX_CAPTURES]
        if len(self._captures) > _MAX_SIGNATURES:
            self._misses.pop(oldest := next(iter(self._captures)), None)
            del self._captures[oldest]

    def _warn(self, message: str, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(message, getattr(self, "__qualname__", "A captured function"), reason)

    def _run_eagerly(self, arguments: TreeSpec, inputs: list[Tensor], captures: list[_CacheEntry]) -> Any:
        if captures and not self._has_warned:
            self._warn(
                "%s runs eagerly while no program fits two calls in a row, because of %s. To keep it in "
                "graph mode, pass what changes as a tensor, or keep it in a buffer.",
                captures[0].miss_reason(),
            )
        args, kwargs = unflatten(arguments, iter(inputs))
        outputs: list[Tensor] = []
        return unflatten(flatten(self.dygraph_function(*args, **kwargs), outputs), iter(outputs))

    def _capture(self, arguments: TreeSpec, inputs: list[Tensor], repeats: Sequence[int]) -> _CacheEntry:
        function = self.dygraph_function
        _refuse_objects_of_tensors(arguments)
        names = feed_names(function, arguments)
        if self.input_spec is not None:
            if len(self.input_spec) != len(inputs):
                raise TypeError(
                    f"input_spec describes {len(self.input_spec)} tensors, but the call has {len(inputs)}"
                )
            for position, spec in enumerate(as_specs(self.input_spec)):
                names[position] = spec.name or names[position]
                check_fits(Variable(names[position], spec.dtype, spec.shape), inputs[position])
        feeds = [
            Feed(names[first], tensor.array, tensor.array.shape, wants_gradient=not tensor.stop_gradient)
            for first, tensor in zip(repeats, inputs, strict=True)
        ]
        owner = getattr(function, "__self__", None)
        captured = capture(function, owner if isinstance(owner, Layer) else None, arguments, feeds)
        return _CacheEntry(captured, self._workspaces)


def _captured_forward(layer: Layer, input_spec: Specs | None) -> StaticFunction:
    return StaticFunction(MethodType(python_of(type(layer).forward), layer), input_spec)


def _refuse_objects_of_tensors(arguments: TreeSpec) -> None:
    """Such an object is a batch, most likely. Each new one would be captured anew."""
    for each in plain_values(arguments):
        for name in [] if isinstance(each, Layer | type) else attribute_names(each):
            if isinstance(value := own_attribute(each, name), Tensor) and not isinstance(value, Parameter):
                raise capturing.CaptureError(
                    f"an argument holds a tensor as {type(each).__name__}.{name}, where it is no input of "
                    "the program. Pass tensors alone, or in lists, tuples, named tuples and dicts."
                )


def as_specs(input_spec: Specs) -> list[InputSpec]:
    if not isinstance(input_spec, list | tuple) or not all(
        isinstance(each, InputSpec | Tensor) for each in input_spec
    ):
        raise TypeError("input_spec must be a list with an InputSpec or an example tensor for each input")
    return [each if isinstance(each, InputSpec) else InputSpec(each.shape, each.dtype) for each in input_spec]


@overload
def to_static(function: _Layer, input_spec: Specs | None = None) -> _Layer: ...  # type: ignore[overload-overlap]
@overload
def to_static(function: Callable[..., Any], input_spec: Specs | None = None) -> StaticFunction: ...
@overload
def to_static(function: None = None, input_spec: Specs | None = None) -> Callable[[Any], Any]: ...
def to_static(function: Any = None, input_spec: Specs | None = None) -> Any:
    """Make a layer, in place, or a function run as a captured program. It also works as a decorator.

    A function may be a whole training step, with `backward()`, `step()` and `clear_grad()`.

    It captures again when a shape, a dtype, the `auto_cast` state, a plain argument or a Python value that
    the code has read changes. `input_spec` restricts the inputs, and serves `jit.save`.
    """
    if input_spec is not None:
        as_specs(input_spec)
    if function is None:
        return functools.partial(to_static, input_spec=input_spec)
    if isinstance(function, DataParallel):
        to_static(function._layers, input_spec)
    elif isinstance(function, Layer):
        earlier_spec = getattr(function.forward, "input_spec", None)
        vars(function)["forward"] = StaticFunction(python_of(function.forward), input_spec or earlier_spec)
    elif callable(function) and not isinstance(function, type):
        return StaticFunction(python_of(function), input_spec)
    else:
        raise TypeError(f"to_static needs a Layer or a function, found {function!r}")
    return function


def python_of(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.dygraph_function if isinstance(function, StaticFunction) else function
