"""Separating the tensors in nested arguments or results from everything else in them."""

import inspect
from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum
from typing import Any, TypeAlias

import numpy as np

from trainref.nn import Layer
from trainref.tensor import Tensor, to_tensor

# Hashable: TENSOR, (container type, keys or None, outlines), or (type, value, None) for a plain value.
Outline: TypeAlias = Any


class _Leaf(Enum):
    TENSOR = "tensor"


TENSOR = _Leaf.TENSOR
_PLAIN = (type(None), int, float, str, bytes, np.generic, np.dtype)


def flatten(tree: Any, tensors: list[Tensor]) -> Outline:
    """Add the tree's tensors to `tensors`, arrays as tensors, and return the rest."""
    if isinstance(tree, Tensor | np.ndarray):
        tensors.append(tree if isinstance(tree, Tensor) else to_tensor(tree))
        return TENSOR
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return kind, None, tuple([flatten(item, tensors) for item in tree])
    if isinstance(tree, dict):
        return (
            OrderedDict if kind is OrderedDict else dict,
            tuple(tree),
            tuple([flatten(item, tensors) for item in tree.values()]),
        )
    if isinstance(tree, (*_PLAIN, Layer, type)) or inspect.isroutine(tree):
        return kind, tree, None
    raise TypeError(
        "captured code takes and returns tensors, plain values and layers, alone or in lists, tuples and "
        f"dicts; found {kind.__name__}"
    )


def flatten_call(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Outline:
    """`flatten((args, kwargs))`, and quicker for the usual call, which has only tensors."""
    if kwargs or not all([isinstance(arg, Tensor) for arg in args]):  # noqa: C419 - a list is faster
        return flatten((args, kwargs), tensors)
    tensors += args
    return tuple, None, ((tuple, None, (TENSOR,) * len(args)), (dict, (), ()))


def unflatten(outline: Outline, tensors: Iterator[Tensor]) -> Any:
    if outline is TENSOR:
        return next(tensors)
    kind, content, children = outline
    if children is None:
        return content
    items = [unflatten(child, tensors) for child in children]
    if content is not None:
        return kind(zip(content, items, strict=True))
    return kind._make(items) if hasattr(kind, "_make") else kind(items)
