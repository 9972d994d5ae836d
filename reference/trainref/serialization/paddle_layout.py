"""Decide which arrays of a file written by Paddle are tensors, as `paddle.load` does.

A state dict lists its tensors in a name table. Elsewhere a tensor is a (name, array) pair, and in a file with
no such pair every array is one. Paddle has no uint16 tensor: it stores bfloat16 under that dtype.
"""

from typing import Any

import numpy as np

from trainref.serialization.dtypes import bfloat16, checked_shape
from trainref.serialization.errors import DamagedFileError
from trainref.serialization.pickle_calls import CopyBudget, StoredArray, StoredTensor
from trainref.serialization.pickle_tree import TreeWalk, filled

_NAME_TABLE = "StructuredToParameterName@@"
_SPLIT_TABLE = "UnpackBigParamInfor@@"


def mark_tensors(root: Any, file_size: int, budget: CopyBudget) -> object:
    """`root` with split arrays joined, Paddle's tables removed, and a `StoredTensor` for each tensor."""
    if isinstance(root, dict) and _SPLIT_TABLE in root:
        for key, entry in _pop_table(root, _SPLIT_TABLE).items():
            root[key] = _join(root, entry, budget)
    if isinstance(root, dict) and _NAME_TABLE in root:
        for key, name in _pop_table(root, _NAME_TABLE).items():
            if key not in root or type(name) is not str:
                raise DamagedFileError("it is damaged: its name table does not match its tensors")
            if type(root[key]) is StoredArray:
                root[key] = _tensor(name, root[key])
        return root
    pairs = _PairsAsTensors(file_size)
    marked = pairs.rebuild(root)
    return marked if pairs.found else _ArraysAsTensors(file_size).rebuild(root)


class _PairsAsTensors(TreeWalk):
    found = False

    def is_leaf(self, container: Any) -> bool:
        is_pair = type(container) is tuple and len(container) == 2
        return is_pair and type(container[0]) is str and type(container[1]) is StoredArray

    def leaf(self, value: Any) -> object:
        match value:
            case StoredTensor(name, stored) | (name, stored):
                self.found = True
                return _tensor(name, stored)
        return value


class _ArraysAsTensors(TreeWalk):
    def leaf(self, value: Any) -> object:
        return _tensor("", value) if type(value) is StoredArray else value


def _tensor(name: str, stored: StoredArray) -> StoredTensor:
    array = filled(stored)
    if array.dtype == np.uint16:
        stored.array = array.view(bfloat16())
    return StoredTensor(name, stored)


def _pop_table(root: dict[Any, Any], name: str) -> dict[Any, Any]:
    table = root.pop(name)
    if not isinstance(table, dict):
        raise DamagedFileError(f"it is damaged: its {name} is not a dict")
    return dict(table)


def _join(root: dict[Any, Any], entry: object, budget: CopyBudget) -> StoredArray:
    """Take the flat parts of an array out of `root`. Paddle splits at 1 GiB under protocols 2 and 3."""
    match entry:
        case {"OriginShape": shape, "slices": list(keys)} if keys and all(type(key) is str for key in keys):
            stored_parts = [root.pop(key, None) for key in keys]
        case _:
            raise DamagedFileError("it is damaged: a split array has no shape or no list of parts")
    parts = [filled(part) for part in stored_parts if type(part) is StoredArray]
    if len(parts) != len(keys) or any(part.ndim != 1 or part.dtype != parts[0].dtype for part in parts):
        raise DamagedFileError("it is damaged: the parts of a split array are missing or do not match")
    byte_count = sum(part.nbytes for part in parts)
    sizes = checked_shape(shape, parts[0].dtype, byte_count)
    budget.spend(byte_count)
    return StoredArray(np.concatenate(parts).reshape(sizes))
