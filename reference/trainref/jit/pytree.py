"""Flattens nested arguments and results into a list of tensors and a hashable description of the rest."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum
from typing import Any, TypeAlias

import numpy as np

from trainref.nn import Layer
from trainref.tensor import Tensor, to_tensor

# Hashable: TENSOR, (container type, keys or None, tree specs), or (type, value, None) for a plain value.
TreeSpec: TypeAlias = Any


class _Leaf(Enum):
    TENSOR = "tensor"
    __hash__ = object.__hash__  # Enum's is in Python, and each call of a captured function takes it


TENSOR = _Leaf.TENSOR
_PLAIN = (type(None), int, float, complex, str, bytes, range, Enum, np.generic, np.dtype)


class Identity:
    """Wraps an object among the arguments, so that it compares by identity whatever its `==` says."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.target is self.target


def is_plain(value: object) -> bool:
    return issubclass(type(value), (*_PLAIN, Layer, type)) or inspect.isroutine(value)


def flatten(tree: Any, tensors: list[Tensor], takes_objects: bool = False) -> TreeSpec:
    """Add the tree's tensors to `tensors`, arrays as tensors, and return the rest."""
    if isinstance(tree, Tensor | np.ndarray):
        tensors.append(tree if isinstance(tree, Tensor) else to_tensor(tree))
        return TENSOR
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return kind, None, tuple([flatten(item, tensors, takes_objects) for item in tree])
    if isinstance(tree, dict):
        count = len(tensors)
        values = tuple([flatten(item, tensors, takes_objects) for item in tree.values()])
        if takes_objects and kind is not dict and kind is not OrderedDict and len(tensors) == count:
            return Identity, Identity(tree), None  # a config, whose class may have behaviour of its own
        return OrderedDict if kind is OrderedDict else dict, tuple(tree), values
    if is_plain(tree):
        return kind, tree, None
    if not takes_objects:
        raise TypeError(
            "captured code returns tensors, plain values and layers, alone or in lists, tuples and dicts; "
            f"found {kind.__name__}"
        )
    if kind is set or kind is frozenset:
        return kind, None, tuple([flatten(item, tensors, takes_objects) for item in tree])
    return Identity, Identity(tree), None


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> TreeSpec:
    """The tree spec of (args, kwargs). It is quicker for the usual call, which has only tensors."""
    if kwargs or not all([isinstance(arg, Tensor) for arg in args]):  # noqa: C419 - a list is faster
        return flatten((args, kwargs), tensors, takes_objects=True)
    tensors += args
    return tuple, None, ((tuple, None, (TENSOR,) * len(args)), (dict, (), ()))


def plain_values(tree: TreeSpec) -> Iterator[Any]:
    """All that a tree spec holds as it is, objects too."""
    if tree is not TENSOR:
        kind, content, children = tree
        if children is None:
            yield content.target if kind is Identity else content
        for child in children or ():
            yield from plain_values(child)


def unflatten(tree: TreeSpec, tensors: Iterator[Tensor]) -> Any:
    if tree is TENSOR:
        return next(tensors)
    kind, content, children = tree
    if children is None:
        return content.target if kind is Identity else content
    items = [unflatten(child, tensors) for child in children]
    if content is not None:
        return kind(zip(content, items, strict=True))
    return kind._make(items) if hasattr(kind, "_make") else kind(items)
