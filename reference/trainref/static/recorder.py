"""Records a program while its Python runs once on an example. That run changes no tensor outside it."""

import itertools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from pathlib import Path
from typing import Any

from trainref import rng
from trainref.autograd import PyLayer, PyLayerContext, outputs_of
from trainref.device import Array, is_floating
from trainref.ops import Operator, layout, network
from trainref.static.program import (
    CALL,
    KEY,
    PY_LAYER,
    REQUIRE,
    SIZE,
    Objective,
    Program,
    Ref,
    Shape,
    Step,
    Variable,
    mapped,
)
from trainref.static.symbol import NoArray, Symbol
from trainref.tensor import Parameter, Tensor, autocast, capturing, dispatch, is_grad_enabled, no_grad
from trainref.tensor.capturing import CaptureError, Changes
from trainref.tensor.sym_int import SymInt

_PACKAGE = f"{Path(__file__).parents[1]}/"
_INTERMEDIATE_FILES = ("sym_int.py", "recorder.py", "symbol.py", "core.py")


class _Origin(IntEnum):
    """What a memory's values depend on."""

    LITERALS = 0
    STATE_OR_RANDOM = 1
    FEEDS = 2


class Recorder:
    """With `is_portable`, the program is for a file, so a PyLayer is captured as the steps of its forward."""

    def __init__(self, program: Program, names: Mapping[Tensor, str] = {}, is_portable: bool = False) -> None:
        self.program = program
        self.on_py_layer: Callable[..., AbstractContextManager[None]] = lambda layer, arguments: nullcontext()
        self.on_draw: Callable[[], AbstractContextManager[None]] = nullcontext
        self.on_call: Callable[[Callable[..., Any], tuple[Any, ...], Changes], None] | None = None
        self._given_names = names
        self._is_portable = is_portable
        self._numbers = itertools.count()
        self._names: dict[Tensor, str] = {}
        self._taken = set[str]()
        self._examples: dict[Tensor, Array] = {}
        self._wanted_gradient = {tensor for tensor in names if not tensor.stop_gradient}
        # By the id of a memory's `last_write` cell, which all views of it share.
        self._origins: dict[int, _Origin] = {}
        self._outside: set[int] = set()
        self._scalars: dict[tuple[Any, ...], SymInt] = {}
        self._checks: dict[str, str] = {}

    @property
    def is_building(self) -> bool:
        """Whether this is `program_guard`'s, in which layers may be built too."""
        return self.program.recorder is self

    @property
    def takes_calls(self) -> bool:
        return self.on_call is not None

    @contextmanager
    def recording(self) -> Iterator[None]:
        for symbol, example in self._examples.items():
            symbol.array = example
        try:
            with _recorder_set_to(self):
                yield
        finally:
            for symbol, example in self._examples.items():
                symbol.array = NoArray(symbol.name, example, self.program.variables[symbol.name].shape)

    # Values

    def add_feed(self, name: str, example: Array, shape: Shape, wants_gradient: bool) -> Tensor:
        if name in self.program.variables:
            raise ValueError(f"the program already has a variable named {name!r}")
        tensor = Tensor(example, stop_gradient=not (wants_gradient and is_floating(example.dtype)))
        symbol = self._declare(tensor, name, shape, _Origin.FEEDS)
        self._outside.add(id(symbol.last_write))
        self.program.feed_names.append(name)
        return symbol

    def add_constant(self, tensor: Tensor) -> None:
        self._add_state(tensor, self._new_name("constant"), _Origin.LITERALS)

    def add_objective(self, loss: Tensor, parameters: Sequence[Tensor], step: Callable[[], None]) -> None:
        self.program.objectives.append(Objective(self.name_of(loss), parameters, step))

    def name_of(self, tensor: Tensor) -> str:
        """Return the program's name for a tensor. One that is new to the program becomes state."""
        if tensor not in self._names:
            tensor.array.strides  # noqa: B018 - raises for another program's symbol
            name = self._unique(self._given_names.get(tensor, tensor.name))
            self._add_state(tensor, name, _Origin.STATE_OR_RANDOM)
        name = self._names[tensor]
        if not tensor.stop_gradient:
            if tensor in self._examples and tensor not in self._wanted_gradient:
                raise CaptureError(
                    f"{_user_line()} uses a tensor that was made to want a gradient in the captured code"
                )
            self._wanted_gradient.add(tensor)
        # A file's frozen weight may be unfrozen after loading. Otherwise the flag holds for this use.
        elif tensor in self._wanted_gradient or (isinstance(tensor, Parameter) and not self._is_portable):
            step = Step(layout.DETACH.name, (Ref(name),), {}, ())
            with _recorder_set_to(None):
                detached = tensor.detach()
            name = self._finish(step, [detached], self._origin_of((tensor,)))[0].name
        return name

    def check_flags(self) -> None:
        """Raise if the captured code unfroze a weight temporarily, which the program would not do."""
        for name, tensor in self.program.state.items():
            if tensor.stop_gradient and tensor in self._wanted_gradient:
                raise CaptureError(f"the captured code changes stop_gradient of {name}; do that outside it")

    def known_name(self, tensor: Tensor) -> str | None:
        return self._names.get(tensor)

    def release(self, tensor: Tensor) -> None:
        """Make a symbol an ordinary tensor again, as a layer that is being built keeps it."""
        is_symbol = self.is_building and tensor in self._examples
        if is_symbol and self._origins[id(tensor.last_write)] < _Origin.FEEDS:
            self._make_ordinary(tensor)

    def release_constants(self) -> None:
        """After the recording, do the same for all that literals alone have made, such as a cached mask."""
        for symbol in list(self._examples):
            if self._origins[id(symbol.last_write)] is _Origin.LITERALS:
                self._make_ordinary(symbol)

    def _make_ordinary(self, symbol: Tensor) -> None:
        del self._names[symbol]
        symbol.array = self._examples.pop(symbol)
        symbol.__class__, symbol.name, symbol.last_write, symbol.node = Tensor, "buffer", [0], None

    def shape_of(self, symbol: Tensor) -> list[Any]:
        name, example = self._names[symbol], symbol.array.shape
        return [
            self._scalar(SIZE, (Ref(name),), {"axis": axis}, example[axis]) if size is None else size
            for axis, size in enumerate(self.program.variables[name].shape)
        ]

    def check_readable(self, tensor: Tensor) -> None:
        if self._origin_of((tensor,)) is not _Origin.LITERALS:
            raise CaptureError(
                f"{_user_line()} reads a tensor's value, as `if`, `item()` and `numpy()` do. A captured "
                "program would keep this run's answer forever. Use trainref.where() or a PyLayer, or run "
                "it eagerly."
            )

    def check_masks(self, indices: Sequence[Tensor]) -> None:
        if self._origin_of(tuple(each for each in indices if each.dtype.kind == "b")) is not _Origin.LITERALS:
            raise CaptureError(
                f"{_user_line()} indexes with a boolean mask, so a shape would depend on values. "
                "Use trainref.where() or masked_fill()."
            )

    # Steps

    def apply(self, operator: Operator, operands: tuple[Any, ...], attributes: dict[str, Any]) -> Tensor:
        step = Step(
            operator.name, self._refs(operands), self._attribute_refs(attributes), (), not is_grad_enabled()
        )
        examples = {name: _example_of(value) for name, value in attributes.items()}
        inputs = list(_example_of(operands))
        is_write = operator is layout.ASSIGN
        is_outside = is_write and id(inputs[0].last_write) in self._outside
        # While a program is built, a literal that is written to a layer is a first value, and no step.
        is_first_value = is_outside and self.is_building and self._origin_of(operands[1:]) is _Origin.LITERALS
        if is_outside and not is_first_value:
            inputs[0] = Tensor(inputs[0].array.copy())
        # Whether a write loses a gradient depends on who wants one when the program runs.
        with _recorder_set_to(None), no_grad() if is_write else nullcontext():
            result = dispatch.apply(operator, *inputs, **examples)
        if is_first_value:
            return result
        return self._finish(step, [result], self._origin_of((*operands, *attributes.values())))[0]

    def apply_py_layer(self, layer: type[PyLayer], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if self._is_portable:
            with no_grad():
                returned = layer.forward(PyLayerContext(), *args, **options)
            sources = [arg for arg in args if isinstance(arg, Tensor)]
            outputs = [
                dispatch.apply(network.LOST_GRADIENT, output.detach(), *sources, name=layer.__name__)
                for output in outputs_of(layer, returned)
            ]
        else:
            attributes: dict[str, Any] = {"layer": layer, "options": self._refs(tuple(options.items()))}
            if autocast.current.policy is not None:
                attributes["autocast"] = autocast.current.policy
            step = Step(PY_LAYER, self._refs(args), attributes, (), not is_grad_enabled())
            # Its Python runs again at every run, so it may read the values.
            readable = mapped(
                _example_of(args), Tensor, lambda each: Tensor(each.array.copy(), each.stop_gradient)
            )
            with _recorder_set_to(None), self.on_draw(), self.on_py_layer(layer, (*args, *options.values())):
                returned = layer.apply(*readable, **dict(_example_of(tuple(options.items()))))
            origin = max(self._origin_of(args), _Origin.STATE_OR_RANDOM)
            outputs = self._finish(step, outputs_of(layer, returned), origin)
        return outputs[0] if isinstance(returned, Tensor) else tuple(outputs)

    def add_call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        changes: Changes,
        example: Callable[[], Tensor] | None = None,
    ) -> Any:
        """The call is not made now. If it returns a tensor, `example` gives one like it."""
        assert self.on_call is not None
        self.on_call(function, args, changes)
        # A weight stays the object itself, so that the call acts on it even if it is frozen.
        inputs = tuple(Ref(self.name_of(each)) if isinstance(each, Symbol) else each for each in args)
        step = Step(CALL, inputs, {"function": function}, (self._new_name(CALL),), not is_grad_enabled())
        if example is None:
            return self.program.steps.append(step)
        with _recorder_set_to(None):
            result = example()
        return self._finish(step, [result], _Origin.FEEDS)[0]

    def next_key(self) -> SymInt:
        with self.on_draw():
            key = SymInt(self, self._new_name(KEY), rng.next_key())
        self.program.steps.append(Step(KEY, (), {}, (key.name,)))
        return key

    def calculate(self, operator: Operator, x: SymInt | int, y: SymInt | int) -> SymInt:
        return self._scalar(operator.name, self._refs((x, y)), {}, operator.forward(*_example_of((x, y))))

    def specialize(self, number: SymInt) -> int:
        if number.name not in self._checks:
            check = self._checks[number.name] = self._new_name("check")
            attributes = {"expected": number.example, "place": _user_line()}
            self.program.steps.append(Step(REQUIRE, (Ref(number.name),), attributes, (check,)))
            self.program.validations.add(check)
        if not _is_asked_by_trainref():
            self.program.validations.discard(self._checks[number.name])
        return number.example

    def _scalar(
        self, operator: str, inputs: tuple[Any, ...], attributes: dict[str, Any], example: int
    ) -> SymInt:
        key = (operator, inputs, *attributes.values())
        if key not in self._scalars:
            number = self._scalars[key] = SymInt(self, self._new_name(SIZE), example)
            self.program.steps.append(Step(operator, inputs, attributes, (number.name,)))
        return self._scalars[key]

    def _refs(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        with_tensors = mapped(values, Tensor, lambda tensor: Ref(self.name_of(tensor)))
        refs: tuple[Any, ...] = mapped(with_tensors, SymInt, lambda number: Ref(number.name))
        return refs

    def _attribute_refs(self, attributes: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(attributes, self._refs(tuple(attributes.values())), strict=True))

    def _origin_of(self, values: tuple[Any, ...]) -> _Origin:
        found: list[Any] = []
        mapped(values, Tensor | SymInt, found.append)
        return max(map(self._origin_of_one, found), default=_Origin.LITERALS)

    def _origin_of_one(self, value: Any) -> _Origin:
        if isinstance(value, Tensor):
            return self._origins.get(id(value.last_write), _Origin.STATE_OR_RANDOM)
        return _Origin.STATE_OR_RANDOM if _is_key(value.name) else _Origin.FEEDS

    def _finish(self, step: Step, results: list[Tensor], origin: _Origin) -> list[Tensor]:
        # Operators have no shape rules, so whatever depends on a dynamic size or a PyLayer is dynamic.
        variables = self.program.variables
        is_dynamic = step.operator == PY_LAYER or any(
            None in variables[name].shape if name in variables else not _is_key(name) for name in step.reads()
        )
        for result in results:
            shape = (None,) * result.ndim if is_dynamic else result.array.shape
            self._declare(result, self._new_name("tmp"), shape, origin)
        outputs = tuple(result.name for result in results)
        self.program.steps.append(Step(step.operator, step.inputs, step.attributes, outputs, step.no_grad))
        return results

    def _declare(self, tensor: Tensor, name: str, shape: Shape, origin: _Origin) -> Tensor:
        tensor.__class__, tensor.name = Symbol, name
        self._examples[tensor] = tensor.array
        if not tensor.stop_gradient:
            self._wanted_gradient.add(tensor)
        self._register(tensor, name, shape, origin)
        return tensor

    def _add_state(self, tensor: Tensor, name: str, origin: _Origin) -> None:
        self.program.state[name] = tensor
        self._outside.add(id(tensor.last_write))
        self._register(tensor, name, tensor.array.shape, origin)

    def _register(self, tensor: Tensor, name: str, shape: Shape, origin: _Origin) -> None:
        self._names[tensor] = name
        self._taken.add(name)
        self.program.variables[name] = Variable(name, tensor.dtype, shape)
        memory = id(tensor.last_write)
        self._origins[memory] = max(origin, self._origins.get(memory, origin))

    def _new_name(self, kind: str) -> str:
        return self._unique(f"{kind}_{next(self._numbers)}")

    def _unique(self, wanted: str) -> str:
        return wanted if wanted not in self._taken else self._new_name(wanted)


class _recorder_set_to:  # noqa: N801 - a context manager
    """Not a `contextmanager`, whose code the tracer would follow and guard at each operator."""

    def __init__(self, recorder: capturing.CaptureHooks | None) -> None:
        self._recorder = recorder

    def __enter__(self) -> None:
        self._outer, capturing.current.recorder = capturing.current.recorder, self._recorder

    def __exit__(self, *exception: object) -> None:
        capturing.current.recorder = self._outer


def _is_key(name: str) -> bool:
    return name.startswith(KEY)


def _example_of(value: Any) -> Any:
    return mapped(value, SymInt, lambda number: number.example)


def _is_asked_by_trainref() -> bool:
    """Whether the code that wants a size's value is a function of ours, and not the user's or a replay."""
    files = (Path(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    asking = next(
        each for each in files if each.name not in _INTERMEDIATE_FILES or not each.is_relative_to(_PACKAGE)
    )
    return asking.is_relative_to(_PACKAGE) and asking.name != "replay.py"


def _user_line() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    frame = next(each for each in frames if not each.f_code.co_filename.startswith(_PACKAGE))
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno},"
