"""Converts an unpickled `Stub` to an array, container, date or path, or else to its class and state."""

import datetime
import uuid
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from trainconform.audit.values.formats.torch_files import as_bytes, rebuilt
from trainconform.audit.values.formats.tree import (
    Budget,
    DictNode,
    Label,
    MetaKey,
    SetNode,
    Timestamp,
    TooLarge,
    annotated,
    named_dtype,
)
from trainconform.audit.values.formats.unpickling import Stub


def from_stub(stub: Stub, budget: Budget) -> Any:
    """Convert one level. The result may contain more stubs."""
    try:
        if (known := _known(stub, budget)) is not None:
            return known
    except TooLarge:
        raise
    # A malformed call can fail in any way. It is then treated as an unknown class.
    except Exception:
        pass
    parts = DictNode([(MetaKey("class", shown=True), Label(stub.name)), *stub.items.pairs])
    parts.pairs += [(MetaKey("state"), state) for state in stub.states]
    for key, values in (("arguments", stub.arguments), ("elements", stub.elements)):
        if values:
            parts[MetaKey(key, shown=key == "arguments")] = values
    return parts


def _known(stub: Stub, budget: Budget) -> Any:
    module, _, function = stub.name.rpartition(".")
    if stub.elements:
        return None
    if stub.name == "collections.OrderedDict" and not stub.arguments:
        return DictNode(stub.items.pairs + [(MetaKey("state"), state) for state in stub.states])
    if stub.items.pairs:
        return None
    if module.partition(".")[0] == "numpy":
        return _numpy_value(function, stub)
    match stub:
        case Stub(name="uuid.UUID", states=[DictNode(pairs=[("int", int(number)), *_])]):
            return str(uuid.UUID(int=number))
    if stub.states:
        return None
    if module in ("torch._utils", "torch.storage"):
        return rebuilt(function, stub.arguments, budget)
    return _standard_value(module.replace("__builtin__", "builtins").partition(".")[0], function, stub)


def _standard_value(package: str, function: str, stub: Stub) -> Any:
    match package, function, stub.arguments:
        case "builtins", "set" | "frozenset", (list(elements),):
            return SetNode(elements)
        case "builtins", "tuple", ((str(name), Stub() as tensor),):
            return annotated(tensor, name=Label(name))  # Paddle's tensor
        case "pathlib", "PosixPath" | "PurePosixPath", parts:
            return str(PurePosixPath(*parts))
        case "datetime", "timedelta", (int(), int(), int()):
            return datetime.timedelta(*stub.arguments)
        case "datetime", "datetime", (packed, *zone):
            moment = Timestamp(datetime.datetime(bytes(as_bytes(packed))), 1)  # type: ignore[call-arg, arg-type]
            return annotated(moment, zone=zone or None)
        case "datetime", "date", (packed,):
            day = datetime.date(bytes(as_bytes(packed)))  # type: ignore[call-arg, arg-type]
            return Timestamp(datetime.datetime.combine(day, datetime.time()), 86400)
    with suppress(TypeError):
        return as_bytes(stub)
    return None


def _numpy_value(function: str, stub: Stub) -> Any:
    match function, stub.arguments, stub.states:
        case "_reconstruct", (kind, _, _), [(1, shape, dtype, bool(is_fortran), data)]:
            if isinstance(data, list) and dtype.arguments[0] in ("O8", "O4"):
                return annotated(data[0] if shape == () else data, shape=Label(str([int(n) for n in shape])))
            array = _array(data, dtype, shape, "F" if is_fortran else "C")
            return annotated(array, kind=None if kind.name == "numpy.ndarray" else kind)
        case "_frombuffer", (data, dtype, shape, order), []:
            return _array(data, dtype, shape, order)
        case "_frombuffer", (data, dtype, shape, "K", axes), []:
            return _array(data, dtype, shape, "C").transpose(axes)
        case "ndarray", (shape, dtype, data), []:
            return _array(data, dtype, shape, "C")
        case "scalar", (dtype, data), []:
            return _array(data, dtype, (), "C")
    return None


def _array(data: Any, described: Stub, shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(as_bytes(data), _dtype(described)).reshape(shape, order=order)


def _dtype(described: Stub) -> np.dtype[Any]:
    code = described.arguments[0]
    dtype = named_dtype(code if isinstance(code, str) else code.name.rpartition(".")[2])
    match described.name, described.states:
        case "numpy.dtype", []:
            return dtype
        case "numpy.dtype", [(3, order, None, None, None, _, _, _)]:
            return dtype if order == "|" else dtype.newbyteorder(order)
        case "numpy.dtype", [(4, order, None, None, None, _, _, _, (_, (unit, int(count), 1, 1)))]:
            return np.dtype(f"{order}{code}[{count}{bytes(as_bytes(unit)).decode()}]")
    raise ValueError("an unknown dtype")
