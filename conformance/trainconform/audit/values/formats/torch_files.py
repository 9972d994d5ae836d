"""Reads PyTorch's two formats, the zip archive and the legacy one, and rebuilds its tensors."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trainconform.audit.values.formats.buffers import Buffer, BufferFile, open_buffer, take
from trainconform.audit.values.formats.tree import (
    ArchiveMember,
    Budget,
    DictNode,
    Label,
    MetaKey,
    annotated,
    named_dtype,
)
from trainconform.audit.values.formats.unpickling import Stub, unpickle

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_FORMAT_RECORDS = {"version", ".data/version", "byteorder", ".format_version", ".storage_alignment"}
# A hash of the other records, and the source lines that TorchScript shows in an error.
_RECORDS_WITHOUT_VALUES = re.compile(r"\.data/serialization_id|code/.*\.debug_pkl")
_MANGLED = re.compile(r"(?<=___torch_mangle_)\d+")
_CONSTANTS = re.compile(r"(?:^  \w+ : Final\[.*\n)+", re.MULTILINE)
_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QInt32": "int32",
    "Untyped": "uint8",
}


@dataclass
class Storage:
    """Its key (which may be an address), its device and any bytes outside its tensors are not compared."""

    dtype: np.dtype[Any]
    data: Buffer = b""

    def whole(self) -> Any:
        return np.frombuffer(self.data, self.dtype)


def _load_reference(storages: dict[str, Storage], reference: Any) -> Any:
    match reference:
        case ("module", kind, _, _):
            return kind  # Its source code is kept only for a warning.
        case ("storage", kind, str(key), _, _) | ("storage", kind, str(key), _, _, None):
            name = kind.name.rpartition(".")[2].removesuffix("Storage")
            return storages.setdefault(key, Storage(named_dtype(_STORAGE_TYPES[name])))
    raise ValueError("not a storage")


def read_legacy(file: BufferFile, budget: Budget) -> tuple[Any, Label]:
    """What follows the magic number: four pickles, then each storage behind its count of elements."""
    storages: dict[str, Storage] = {}
    load = partial(_load_reference, storages)
    version, system, root, keys = (unpickle(file, budget, load) for _ in range(4))
    if not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(storages):
        raise ValueError("the storages are not those that the pickle names")
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * storages[key].dtype.itemsize
        storages[key].data = take(file, size)
        if len(storages[key].data) != size:
            raise ValueError("a storage is cut short")
    is_little = any(pair == ("little_endian", True) for pair in system.pairs)
    return root, Label(f"legacy format {version:d}, {'little' if is_little else 'big'}-endian")


def is_archive(names: list[str]) -> bool:
    folder = names[0].partition("/")[0] if names else ""
    inside = {name for name in names if name.startswith(f"{folder}/")}
    return f"{folder}/data.pkl" in inside and len(inside) == len(names)


def read_archive(members: list[tuple[str, Buffer]], budget: Budget) -> DictNode:
    """The folder that holds the records is named after the file, so its name is ignored."""
    records = {name.partition("/")[2]: data for name, data in members}
    # TorchScript numbers its classes by how many the process has compiled so far.
    numbers = sorted({int(number) for name in records for number in _MANGLED.findall(name)})
    ranks = {str(number): str(rank) for rank, number in enumerate(numbers)}
    rename = partial(_MANGLED.sub, lambda found: ranks.get(found[0], found[0]))
    tree, used = DictNode(), set()
    for stem in ("data", "constants", "traced_inputs"):
        if (name := f"{stem}.pkl") in records:
            storages: dict[str, Storage] = {}
            file = open_buffer(records[name])
            root = unpickle(file, budget, partial(_load_reference, storages), rename)
            tree[MetaKey("" if stem == "data" else stem, shown=True)] = annotated(
                root, rest=file.read() or None
            )
            for key, storage in storages.items():
                storage.data = records[f"{stem}/{key}"]
            used |= {name, *(f"{stem}/{key}" for key in storages)}
    for name, data in records.items():
        if name not in used and not _RECORDS_WITHOUT_VALUES.fullmatch(name):
            tree[MetaKey(rename(name), shown=True)] = _other_record(name, data, rename)
    return tree


def _other_record(name: str, data: Buffer, rename: "partial[str]") -> Any:
    if name in _FORMAT_RECORDS:
        return Label(str(data, "latin1"))
    if name.startswith("code/"):
        # A class's constants come out of a set, in another order in each process.
        return _CONSTANTS.sub(
            lambda run: "".join(sorted(run[0].splitlines(True))), rename(str(data, "utf-8"))
        )
    return ArchiveMember(data)


def rebuilt(function: str, arguments: tuple[Any, ...], budget: Budget) -> Any:
    """The result of one of PyTorch's rebuild functions in a pickle, or None if it is unknown."""
    match function, arguments:
        case "_load_from_bytes", _:
            return _storage(arguments, budget)
        case "_rebuild_parameter", (tensor, bool(has_gradient), hooks):
            return annotated(
                tensor, parameter=Label(f"requires_grad={has_gradient}"), hooks=_unless_empty(hooks)
            )
        case "_rebuild_tensor_v2" | "_rebuild_tensor_v3", (storage, offset, shape, strides, *more) if more[
            1:
        ]:
            grad, hooks, *rest = more
            if isinstance(storage, Stub) and storage.name.endswith("._load_from_bytes"):
                storage = _storage(storage.arguments, budget)
            dtype = (
                named_dtype(rest.pop(0).name.removeprefix("torch.")) if "v3" in function else storage.dtype
            )
            if dtype.hasobject or not all(0 <= each < 1 << 40 for each in (offset, *shape, *strides)):
                return None
            steps = [stride * dtype.itemsize for stride in strides]
            last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
            if 0 in shape:
                tensor = np.empty(shape, dtype)
            elif (last + 1) * dtype.itemsize > len(storage.data):
                return None
            else:
                tensor = np.ndarray(shape, dtype, storage.data, offset * dtype.itemsize, steps)
            wanted = Label("True") if grad else None
            return annotated(tensor, requires_grad=wanted, hooks=_unless_empty(hooks), flags=rest or None)
    return None


def _unless_empty(hooks: Any) -> Any:
    is_empty = isinstance(hooks, Stub) and hooks.name == "collections.OrderedDict" and not hooks.items.pairs
    return None if is_empty else hooks


def _storage(arguments: tuple[Any, ...], budget: Budget) -> Any:
    """Outside `torch.save`, a storage is pickled as a whole legacy file."""
    data = as_bytes(*arguments)
    budget.spend(len(data))
    file = open_buffer(data)
    if unpickle(file, budget) != LEGACY_MAGIC:
        raise ValueError("not a legacy file")
    return read_legacy(file, budget)[0]


def as_bytes(value: Any) -> Buffer:
    """Protocol 2 has no opcode for bytes, and spells them as a call."""
    match value:
        case bytes() | memoryview():
            return value
        case Stub(name="_codecs.encode", arguments=(str(text), "latin1")):
            return text.encode("latin1")
        case Stub(name="__builtin__.bytes" | "builtins.bytes", arguments=()):
            return b""
    raise TypeError("not bytes")
