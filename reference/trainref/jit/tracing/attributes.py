"""Attribute lookup that finds what Python would, without running properties or other user code."""

from collections.abc import Mapping
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from trainref.jit.tracing.guards import ABSENT

_FIELDS = (MemberDescriptorType, GetSetDescriptorType)


def of_class(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return ABSENT


def python_method(holder: object, name: str) -> FunctionType | None:
    found = of_class(type(holder), name)
    return found if isinstance(found, FunctionType) else None


def built_in_method(holder: object, name: str) -> Any:
    """The method that those written in Python override."""
    found = (vars(base).get(name) for base in type(holder).__mro__)
    return next(each for each in found if each is not None and not isinstance(each, FunctionType))


def own_attributes(holder: object) -> Mapping[str, Any]:
    try:
        found: Mapping[str, Any] = built_in_method(holder, "__getattribute__")(holder, "__dict__")
    except AttributeError:
        return {}
    return found


def own_attribute(holder: object, name: str) -> Any:
    """What an assignment to the attribute would replace."""
    if isinstance(field := of_class(type(holder), name), _FIELDS):
        try:
            return field.__get__(holder)
        except Exception:  # a getter in C may raise anything
            return ABSENT
    return own_attributes(holder).get(name, ABSENT)


def put_attribute(holder: object, name: str, value: Any) -> None:
    if value is ABSENT:
        built_in_method(holder, "__delattr__")(holder, name)
    else:
        built_in_method(holder, "__setattr__")(holder, name, value)


def stored_attribute(holder: object, name: str) -> Any:
    """The value, or the descriptor that would compute it."""
    inherited = of_class(type(holder), name)
    if of_class(type(inherited), "__set__") is not ABSENT and not isinstance(inherited, _FIELDS):
        return inherited
    own = own_attribute(holder, name)
    if own is ABSENT and isinstance(holder, type):
        own = of_class(holder, name)
    return inherited if own is ABSENT and not isinstance(inherited, _FIELDS) else own


def attribute_names(holder: object) -> list[str]:
    """All but Python's own."""
    classes = (holder if isinstance(holder, type) else type(holder)).__mro__
    names = [*own_attributes(holder), *(name for base in classes for name in vars(base))]
    return [name for name in dict.fromkeys(names) if isinstance(name, str) and not name.startswith("__")]


def content_of(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return ABSENT
