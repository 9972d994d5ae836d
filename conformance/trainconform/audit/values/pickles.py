"""Reads the pickles of PyTorch, Paddle and NumPy. What a file names is never imported or called."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

Storages = Callable[[str], bytes]
"""The bytes of one of PyTorch's storages, by its key."""

_LEGACY_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
# Up to this many bytes after the last pickle are a checksum, which would cover time stamps too.
_LONGEST_TRAILER = 64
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
}


class Inert:
    """Stands for whatever a pickle asks for, and only notes what is done to it."""

    name = ""
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    items: dict[Any, Any]
    elements: list[Any]
    state: Any = None

    def __new__(cls, *arguments: Any, **keywords: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments, made.keywords, made.items, made.elements = arguments, keywords, {}, []
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, elements: list[Any]) -> None:
        self.elements += elements

    def __repr__(self) -> str:
        return f"{self.name}{self.arguments}"


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Inert]:
        return type("Inert", (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def unpickled(data: bytes) -> tuple[Any, Storages | None]:
    """The inert contents of a file of one or more pickles."""
    file = io.BytesIO(data)
    found = [_Unpickler(file, encoding="latin1").load()]
    if found[0] == _LEGACY_TORCH_MAGIC:
        return _legacy_torch(file)
    while data[file.tell() : file.tell() + 1] == pickle.PROTO and len(data) - file.tell() > _LONGEST_TRAILER:
        found.append(_Unpickler(file, encoding="latin1").load())
    rest = file.read()
    if rest and not (len(rest) <= _LONGEST_TRAILER and rest.endswith(b"TRAINREF")):
        found.append(rest)
    return found[0] if len(found) == 1 else found, None


def _legacy_torch(file: io.BytesIO) -> tuple[Any, Storages]:
    """After the pickles come the storages, each behind its count of elements."""
    item_sizes = {}

    class Noting(_Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            item_sizes[reference[2]] = _storage_dtype(reference[1]).itemsize
            return reference

    *_, root, keys = (Noting(file).load() for _ in range(4))
    storages = {key: file.read(int.from_bytes(file.read(8), "little") * item_sizes[key]) for key in keys}
    return root, storages.__getitem__


def meaning_of(made: Inert, storages: Storages | None) -> Any:
    """An array or a plain container, one level deep."""
    module, _, function = made.name.rpartition(".")
    if module.partition(".")[0] == "numpy" and (array := _numpy_value(function, made)) is not None:
        return array
    match function, made.arguments:
        case "_rebuild_tensor_v2" | "_rebuild_tensor_v3", (reference, offset, shape, strides, *rest) if (
            storages
        ):
            dtype = named_dtype(rest[2].name[6:]) if function[-1] == "3" else _storage_dtype(reference[1])
            if 0 in shape:
                return np.empty(shape, dtype)
            steps = [stride * dtype.itemsize for stride in strides]
            return np.ndarray(shape, dtype, storages(reference[2]), offset * dtype.itemsize, steps)
        case ("_rebuild_parameter", (tensor, *_)) | ("tuple", ((str(), Inert() as tensor),)):
            return tensor
        case "encode", (str(text), "latin1"):
            return text.encode("latin1")
        case "bytes", ():
            return b""
        case "OrderedDict" | "defaultdict" | "AttributeDict", _ if made.items:
            return made.items
        case "set" | "frozenset", (list(elements),):
            return sorted(elements, key=repr)
    fields = {"class": made.name, "arguments": made.arguments, "state": made.state, "elements": made.elements}
    return {key: value for key, value in (fields | made.keywords).items() if value} | made.items


def _numpy_value(function: str, made: Inert) -> Any:
    match function, made.arguments, made.state:
        case "_reconstruct", _, (_, shape, dtype, is_fortran, data):
            return _array(data, dtype, shape, "F" if is_fortran else "C")
        case "_frombuffer", (data, dtype, shape, order, *_), _:
            return _array(data, dtype, shape, order)
        case "ndarray", (shape, dtype, data), _:
            return _array(data, dtype, shape, "C")
        case "scalar", (dtype, data), _:
            return _array(data, dtype, (), "C")
    return None


def _array(data: Any, described: Any, shape: tuple[int, ...], order: Any) -> Any:
    if isinstance(data, Inert):
        data = meaning_of(data, None)
    code = described.arguments[0]
    if not isinstance(data, bytes | bytearray | memoryview):
        return data  # the elements of an array of objects
    if not isinstance(code, str):
        return np.frombuffer(data, named_dtype(code.name.rpartition(".")[2])).reshape(shape, order=order)
    dtype = named_dtype(code).newbyteorder(described.state[1] if described.state else "=")
    return np.frombuffer(data, dtype).reshape(shape, order=order)


def _storage_dtype(storage_class: type[Inert]) -> np.dtype[Any]:
    kind = storage_class.name.rpartition(".")[2].removesuffix("Storage")
    return named_dtype(_STORAGE_TYPES.get(kind, "uint8"))


def named_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name) if name.startswith(("bfloat", "float8")) else name)
