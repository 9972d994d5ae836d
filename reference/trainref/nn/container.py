"""Layers that hold a sequence of layers or parameters, named "0", "1", ... in the state."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar, overload

from trainref.nn.layer import Layer
from trainref.tensor import Parameter

_Item = TypeVar("_Item", Layer, Parameter)


class _Sequence(Layer, Generic[_Item]):
    def __init__(self, kind: type[_Item], items: Iterable[_Item] | None) -> None:
        super().__init__()
        self._kind: type[_Item] = kind
        self._names: list[str] = []
        self.extend(() if items is None else items)

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[_Item]:
        return (vars(self)[name] for name in self._names)

    @overload
    def __getitem__(self, index: int | str) -> _Item: ...

    @overload
    def __getitem__(self, index: slice) -> Self: ...

    def __getitem__(self, index: int | str | slice) -> Any:
        if not isinstance(index, slice):
            return vars(self)[self._name_at(index)]
        part = Layer.__new__(type(self))
        _Sequence.__init__(part, self._kind, list(self)[index])
        part.training = self.training
        return part

    def __setitem__(self, index: int | str, item: _Item) -> None:
        self._add_member(self._name_at(index), item, self._kind)

    def append(self, item: _Item) -> Self:
        """Add one item at the end."""
        number = len(self)
        while str(number) in vars(self):  # an item may have been given this number as its name
            number += 1
        self._add_member(str(number), item, self._kind)
        return self

    def extend(self, items: Iterable[_Item]) -> Self:
        """Add several items at the end."""
        for item in list(items):
            self.append(item)
        return self

    def _add_member(self, name: str, member: object, kind: type) -> None:
        is_new = name not in vars(self)
        super()._add_member(name, member, kind)
        if is_new and kind is self._kind:
            self._names.append(name)

    def _name_at(self, index: int | str) -> str:
        if isinstance(index, str):
            if index not in self._names:
                raise KeyError(f"there is no item named {index!r}; the names are {self._names}")
            return index
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} items")
        return self._names[index]


class LayerList(_Sequence[Layer]):
    """A list whose layers are part of the model."""

    def __init__(self, sublayers: Iterable[Layer] | None = None) -> None:
        super().__init__(Layer, sublayers)


class ParameterList(_Sequence[Parameter]):
    """A list whose parameters are part of the model."""

    def __init__(self, parameters: Iterable[Parameter] | None = None) -> None:
        super().__init__(Parameter, parameters)


class Sequential(_Sequence[Layer]):
    """Layers applied one after another. Each is given alone or as a (name, layer) pair."""

    def __init__(self, *layers: Layer | Sequence[Any]) -> None:
        super().__init__(Layer, None)
        for entry in layers:
            if isinstance(entry, Layer):
                self.append(entry)
            elif not (isinstance(entry, Sequence) and len(entry) == 2 and isinstance(entry[0], str)):
                raise TypeError(f"expected a layer or a (name, layer) pair, found {entry!r}")
            elif entry[0] in self._names:
                raise ValueError(f"two layers are named {entry[0]!r}")
            else:
                self.add_sublayer(*entry)

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x
