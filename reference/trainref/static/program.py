"""A program is a list of steps over named values. A step is an operator of `trainref.ops`, or one of these:

    "key"       Draws a random key.
    "size"      The size of its input's axis `axis`.
    "require"   Raises unless its input equals `expected`. `place` says which line of the source relied on it.
    "py_layer"  Calls the PyLayer `layer` with `options`, under `autocast`. It may have several outputs.
    "call"      Calls `function`, such as `backward` or an optimizer's `step`. Only `to_static` records it.

A value is a tensor, or a Python integer: a key, a size, or arithmetic on sizes. An input or an attribute that
is a `Ref`, also within tuples and slices, stands for a value; all else is literal.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from trainref.arguments import check_name
from trainref.device import DType, as_dtype, is_half
from trainref.tensor import Tensor
from trainref.tensor.capturing import CaptureHooks

KEY, SIZE, REQUIRE, PY_LAYER, CALL = "key", "size", "require", "py_layer", "call"

# None is a size that is known only when the program runs.
Shape: TypeAlias = tuple[int | None, ...]


@dataclass(frozen=True)
class Variable:
    """The name, element type and shape of a tensor, in a program or a scope."""

    name: str
    dtype: DType
    shape: Shape = ()


@dataclass(frozen=True)
class Ref:
    name: str


@dataclass(frozen=True, eq=False)
class Step:
    operator: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    outputs: tuple[str, ...]
    no_grad: bool = False

    def reads(self) -> Iterator[str]:
        """The names of the values that it needs."""
        names: list[str] = []
        mapped((*self.inputs, *self.attributes.values()), Ref, lambda ref: names.append(ref.name))
        return iter(names)

    def arguments(self, values: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the inputs and the attributes, with each `Ref` replaced by its value."""
        inputs, pairs = mapped((self.inputs, (*self.attributes.items(),)), Ref, lambda ref: values[ref.name])
        return inputs, dict(pairs)

    def __str__(self) -> str:
        def shown(value: Any) -> str:
            return repr(mapped(value, Ref, lambda ref: _Bare(ref.name)))

        arguments = [
            *map(shown, self.inputs),
            *(f"{name}={shown(value)}" for name, value in self.attributes.items()),
        ]
        if self.operator == CALL:
            arguments[-1] = f"function={self.attributes['function'].__qualname__}"
        assigned = f"{', '.join(self.outputs)} = " if self.outputs else ""
        return f"{assigned}{self.operator}({', '.join(arguments)}){'  # no_grad' if self.no_grad else ''}"


class _Bare(str):
    __repr__ = str.__str__


def mapped(value: Any, kind: Any, convert: Callable[[Any], Any]) -> Any:
    """`value`, with each `kind` in it converted, within tuples and slices too."""
    if isinstance(value, kind):
        return convert(value)
    if type(value) is tuple:
        return tuple(mapped(item, kind, convert) for item in value)
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), kind, convert))
    return value


class Objective(NamedTuple):
    """What `minimize` adds to a program: the name of a loss, and the optimizer's parameters and step."""

    loss: str
    parameters: Sequence[Tensor]
    step: Callable[[], None]


class Block:
    """The tensor variables of a program, by name."""

    def __init__(self) -> None:
        self.vars: dict[str, Variable] = {}

    def create_var(self, name: str, type: str = "float32") -> Variable:
        """Declare a variable; `type` is a dtype name. Declaring it again gives the same variable."""
        check_name("a variable's name", name)
        dtype = as_dtype(type)
        variable = self.vars.setdefault(name, Variable(name, dtype))
        if variable.dtype != dtype:
            raise ValueError(f"variable {name!r} is already declared as {variable.dtype}, not {dtype}")
        return variable


class Program:
    """A computation that can be run again without the Python that described it. `print` lists its steps.

    `feed_names` are its inputs, and `fetch_names` the outputs of one that came from a layer. The other
    attributes are internal.
    """

    def __init__(self) -> None:
        self.feed_names: list[str] = []
        self.fetch_names: list[str] = []
        self.steps: list[Step] = []
        # Parameters, buffers and constants: the live tensors, so that a run sees their present values.
        self.state: dict[str, Tensor] = {}
        self.objectives: list[Objective] = []
        # Checks that trainref's own functions made of their arguments. They go if those tensors go.
        self.validations: set[str] = set()
        # For one that `program_guard` builds, and may go on with.
        self.recorder: CaptureHooks | None = None
        self._block = Block()

    def global_block(self) -> Block:
        return self._block

    def current_block(self) -> Block:
        return self._block

    @property
    def variables(self) -> dict[str, Variable]:
        return self._block.vars

    def has_half_precision(self) -> bool:
        return any(is_half(variable.dtype) for variable in self.variables.values())

    def __str__(self) -> str:
        def declared(role: str, names: Any) -> list[str]:
            variables = (self.variables[name] for name in names)
            return [f"{role} {each.name}: {each.dtype}{list(each.shape)}" for each in variables]

        lines = [*declared("feed", self.feed_names), *declared("state", self.state), *map(str, self.steps)]
        return "\n".join([*lines, *(f"fetch {name}" for name in self.fetch_names)])
