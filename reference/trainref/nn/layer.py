"""The base of all layers. Its attributes are its members: parameters, buffers and sublayers."""

import copy
import re
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Self, SupportsIndex, TypeAlias, TypeVar

from trainref.arguments import check_type
from trainref.device import DTypeLike, Place, as_dtype, device_at, is_floating, to_device
from trainref.nn import state
from trainref.nn.initializer import Constant, Initializer, XavierUniform
from trainref.tensor import Parameter, Tensor, capturing
from trainref.tensor.parameter import Location

# How a parameter starts: by an initializer, by the layer's default (None), or not at all (False).
ParameterSpec: TypeAlias = Initializer | Literal[False] | None

_Member = TypeVar("_Member")


class Layer:
    """A part of a model. Assign parameters and layers to attributes, and define `forward`."""

    training: bool
    _model_location: Location
    _saved_buffers: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Set up here, so that a subclass works whenever it calls super().__init__().
        layer = super().__new__(cls)
        vars(layer).update(training=True, _model_location=Location(), _saved_buffers=set())
        return layer

    def __init__(self) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the layer's output."""
        raise NotImplementedError(f"{type(self).__name__} defines no forward()")

    def __repr__(self) -> str:
        members = [f"{name}={tensor.shape}" for name, tensor in self._own_members(Parameter)]
        members += [f"{name}={type(layer).__name__}" for name, layer in self._own_members(Layer)]
        return f"{type(self).__name__}({', '.join(members)})"

    def __copy__(self) -> Self:
        """Python's usual shallow copy, but a captured method computes with the copy."""
        twin: Self = copy.copy(_Reduced(self.__reduce_ex__(4)))  # type: ignore[assignment]
        for name, value in list(vars(twin).items()):
            if hasattr(type(value), "_for_copy"):
                vars(twin)[name] = value._for_copy(self, twin)
        return twin

    # Adding members

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            value.location.attach(self._model_location, name)
        elif value is not None and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{name!r} is a parameter and cannot become a {type(value).__name__}; "
                "change its values with set_value()"
            )
        elif isinstance(value, Layer):
            value._model_location.attach(self._model_location, name)
        elif isinstance(value, Tensor) and (recorder := capturing.current.recorder) is not None:
            recorder.release(value)
        super().__setattr__(name, value)

    def create_parameter(
        self,
        shape: Sequence[int],
        attr: Initializer | None = None,
        dtype: DTypeLike | None = None,
        is_bias: bool = False,
        default_initializer: Initializer | None = None,
    ) -> Parameter:
        """Return a new parameter, to be assigned to an attribute.

        Its values come from `attr`, or else `default_initializer`, or else are zero for a bias and
        Xavier-uniform for a weight.
        """
        wanted = as_dtype("float32" if dtype is None else dtype)
        if not is_floating(wanted):
            raise TypeError(f"a parameter needs a float dtype, found {wanted}; use register_buffer()")
        initializer = default_initializer if attr is None else attr
        if initializer is None:
            initializer = Constant() if is_bias else XavierUniform()
        if not callable(initializer):
            raise TypeError(f"expected an initializer from nn.initializer, found {initializer!r}")
        parameter = Parameter(initializer(shape, wanted))
        if parameter.shape != list(shape):
            raise ValueError(f"the initializer gave the shape {parameter.shape}; expected {list(shape)}")
        kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()
        parameter.name = parameter.name.replace("parameter", kind) + (".b_0" if is_bias else ".w_0")
        return parameter

    def add_parameter(self, name: str, parameter: Parameter) -> Parameter:
        """Add a parameter under a computed name."""
        self._add_member(name, parameter, Parameter)
        return parameter

    def add_sublayer(self, name: str, sublayer: "Layer") -> "Layer":
        """Add a layer under a computed name."""
        self._add_member(name, sublayer, Layer)
        return sublayer

    def register_buffer(self, name: str, tensor: Tensor, persistable: bool = True) -> None:
        """Add a tensor that is not trained. If `persistable`, it is part of the state."""
        if isinstance(tensor, Parameter):
            raise TypeError(f"the buffer {name!r} must be a plain tensor, found a Parameter")
        self._add_member(name, tensor, Tensor)
        if persistable:
            self._saved_buffers.add(name)
        else:
            self._saved_buffers.discard(name)

    def _add_member(self, name: str, member: object, kind: type) -> None:
        check_type(f"{name!r}", member, kind)
        if not name or "." in name:
            raise ValueError(f"a member's name must not be empty or hold a dot, found {name!r}")
        if getattr(self, name, None) is not None and not isinstance(getattr(self, name), kind):
            raise ValueError(f"{type(self).__name__} already has an attribute {name!r} of another kind")
        setattr(self, name, member)

    # Listing members. A shared one is listed once, under its first name.

    def _own_members(self, kind: type[_Member]) -> list[tuple[str, _Member]]:
        return [(name, value) for name, value in vars(self).items() if isinstance(value, kind)]

    def _walk_layers(self, path: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, "Layer"]]:
        """Yield this layer and all below it, by every path. A link back up is not followed."""
        yield path, self
        above = (*above, id(self))
        for name, layer in self._own_members(Layer):
            if id(layer) not in above:
                yield from layer._walk_layers(_joined(path, name), above)

    def _named_members(self, kind: type[_Member], prefix: str, deep: bool) -> Iterator[tuple[str, _Member]]:
        layers = self._walk_layers(prefix) if deep else [(prefix, self)]
        return _first_of_each(
            (_joined(path, name), member)
            for path, layer in layers
            for name, member in layer._own_members(kind)
        )

    def named_children(self) -> Iterator[tuple[str, "Layer"]]:
        """Yield the layers directly below this one, with their names."""
        return self._named_members(Layer, "", deep=False)

    def children(self) -> Iterator["Layer"]:
        """Yield the layers directly below this one."""
        return (layer for _, layer in self.named_children())

    def named_sublayers(self, prefix: str = "", include_self: bool = False) -> Iterator[tuple[str, "Layer"]]:
        """Yield the layers below this one, with their dotted names."""
        return (
            pair for pair in _first_of_each(self._walk_layers(prefix)) if include_self or pair[1] is not self
        )

    def sublayers(self, include_self: bool = False) -> list["Layer"]:
        """Return the layers below this one."""
        return [layer for _, layer in self.named_sublayers(include_self=include_self)]

    def named_parameters(
        self, prefix: str = "", include_sublayers: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield the parameters, with their dotted names."""
        return self._named_members(Parameter, prefix, include_sublayers)

    def parameters(self, include_sublayers: bool = True) -> list[Parameter]:
        """Return the parameters."""
        return [parameter for _, parameter in self.named_parameters(include_sublayers=include_sublayers)]

    def named_buffers(self, prefix: str = "", include_sublayers: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that are not parameters, with their dotted names."""
        tensors = self._named_members(Tensor, prefix, include_sublayers)
        return ((name, tensor) for name, tensor in tensors if not isinstance(tensor, Parameter))

    def buffers(self, include_sublayers: bool = True) -> list[Tensor]:
        """Return the tensors that are not parameters."""
        return [buffer for _, buffer in self.named_buffers(include_sublayers=include_sublayers)]

    # Acting on all members

    def train(self) -> Self:
        """Switch to training: dropout drops, and batch statistics are used and tracked."""
        for _, layer in self._walk_layers():
            layer.training = True
        return self

    def eval(self) -> Self:
        """Switch to evaluation."""
        for _, layer in self._walk_layers():
            layer.training = False
        return self

    def clear_gradients(self, set_to_zero: bool = False) -> None:
        """Drop the parameters' gradients, or with `set_to_zero` replace them by zeros."""
        for parameter in self.parameters():
            parameter.clear_grad(set_to_zero)

    def to(self, device: Place | str | None = None, dtype: DTypeLike | None = None) -> Self:
        """Move the parameters and buffers, or convert floats. They stay the same objects, so ties hold."""
        target = None if device is None else device_at(device)
        wanted = None if dtype is None else as_dtype(dtype)
        if wanted is not None and not is_floating(wanted):
            raise TypeError(f"a layer needs a float dtype, found {wanted}")
        for _, member in self._named_members(Tensor, "", deep=True):
            for tensor in [member] if member.grad is None else [member, member.grad]:
                array = tensor.array if target is None else to_device(tensor.array, target)
                if wanted is not None and is_floating(array.dtype):
                    array = array.astype(wanted, copy=False)
                if array is not tensor.array:
                    tensor.array = array
                    tensor.mark_written()
        return self

    def astype(self, dtype: DTypeLike) -> Self:
        """The same as `to(dtype=dtype)`."""
        return self.to(dtype=dtype)

    # State

    def state_dict(self) -> OrderedDict[str, Tensor]:
        """Return the live parameters and saved buffers by dotted name; a shared one under each name."""
        tensors: OrderedDict[str, Tensor] = OrderedDict()
        for path, layer in self._walk_layers():
            buffers = [pair for pair in layer._own_members(Tensor) if pair[0] in layer._saved_buffers]
            for name, tensor in [*layer._own_members(Parameter), *buffers]:
                tensors[_joined(path, name)] = tensor
        return tensors

    def check_state_dict(self, state_dict: Mapping[str, Any], strict: bool = False) -> None:
        """Raise what `set_state_dict` would raise, and with `strict` for missing keys too. Change nothing."""
        state.check(self.state_dict(), state_dict, strict)

    def set_state_dict(self, state_dict: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Copy tensors or NumPy arrays into the layer, and return the missing and the unexpected keys.

        Those keys are warned about. A wrong shape or dtype raises, and then nothing has changed.
        """
        targets = self.state_dict()
        state.check(targets, state_dict, strict=False)
        missing = [key for key in targets if key not in state_dict]
        unexpected = [key for key in state_dict if key not in targets]
        # Warnings come before the copy, because a filter can turn them into errors.
        if missing:
            warnings.warn(f"missing from the state, so left as they are: {missing}", stacklevel=2)
        if unexpected:
            warnings.warn(f"in the state but not in the layer, so ignored: {unexpected}", stacklevel=2)
        for first, second in state.conflicts(targets, state_dict):
            message = f"{first!r} and {second!r} are one tensor but differ in the state; {second!r} is used"
            warnings.warn(message, stacklevel=2)
        state.copy_in(targets, state_dict)
        return missing, unexpected

    set_dict = set_state_dict
    load_dict = set_state_dict


class _Reduced(NamedTuple):
    """Lets `copy.copy` work from an object's `__reduce_ex__`, which it skips if there is a `__copy__`."""

    recipe: Any

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.recipe


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _first_of_each(named: Iterable[tuple[str, _Member]]) -> Iterator[tuple[str, _Member]]:
    seen = set()
    for name, member in named:
        if id(member) not in seen:
            seen.add(id(member))
            yield name, member


@contextmanager
def restoring_modes(layer: Layer) -> Iterator[None]:
    """After the block, put the layer and each sublayer back in the mode, train or eval, that it had."""
    modes = [(each, each.training) for each in layer.sublayers(include_self=True)]
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training
