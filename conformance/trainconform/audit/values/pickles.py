"""What a pickled object means: an array, a container, a date or a path, and otherwise all that made it."""

import datetime
import uuid
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from trainconform.audit.values.torch_files import as_bytes, rebuilt
from trainconform.audit.values.tree import (
    Aside,
    Budget,
    Label,
    Moment,
    Pairs,
    TooLarge,
    Unordered,
    annotated,
    named_dtype,
)
from trainconform.audit.values.unpickling import Inert


def meaning_of(made: Inert, budget: Budget) -> Any:
    """One level deep."""
    try:
        if (known := _known(made, budget)) is not None:
            return known
    except TooLarge:
        raise
    # A call that is not as its library writes it can fail in any way, and is then read as a stranger's.
    except Exception:
        pass
    parts = Pairs([(Aside("class", shown=True), Label(made.name)), *made.items.pairs])
    parts.pairs += [(Aside("state"), state) for state in made.states]
    for key, values in (("arguments", made.arguments), ("elements", made.elements)):
        if values:
            parts[Aside(key, shown=key == "arguments")] = values
    return parts


def _known(made: Inert, budget: Budget) -> Any:
    module, _, function = made.name.rpartition(".")
    if made.elements:
        return None
    if made.name == "collections.OrderedDict" and not made.arguments:
        return Pairs(made.items.pairs + [(Aside("state"), state) for state in made.states])
    if made.items.pairs:
        return None
    if module.partition(".")[0] == "numpy":
        return _numpy_value(function, made)
    match made:
        case Inert(name="uuid.UUID", states=[Pairs(pairs=[("int", int(number)), *_])]):
            return str(uuid.UUID(int=number))
    if made.states:
        return None
    if module in ("torch._utils", "torch.storage"):
        return rebuilt(function, made.arguments, budget)
    return _standard_value(module.replace("__builtin__", "builtins").partition(".")[0], function, made)


def _standard_value(package: str, function: str, made: Inert) -> Any:
    match package, function, made.arguments:
        case "builtins", "set" | "frozenset", (list(elements),):
            return Unordered(elements)
        case "builtins", "tuple", ((str(name), Inert() as tensor),):
            return annotated(tensor, name=Label(name))  # Paddle's tensor
        case "pathlib", "PosixPath" | "PurePosixPath", parts:
            return str(PurePosixPath(*parts))
        case "datetime", "timedelta", (int(), int(), int()):
            return datetime.timedelta(*made.arguments)
        case "datetime", "datetime", (packed, *zone):
            moment = Moment(datetime.datetime(as_bytes(packed)), 1)  # type: ignore[call-arg, arg-type]
            return annotated(moment, zone=zone or None)
        case "datetime", "date", (packed,):
            day = datetime.date(as_bytes(packed))  # type: ignore[call-arg, arg-type]
            return Moment(datetime.datetime.combine(day, datetime.time()), 86400)
    with suppress(TypeError):
        return as_bytes(made)
    return None


def _numpy_value(function: str, made: Inert) -> Any:
    match function, made.arguments, made.states:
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


def _array(data: Any, described: Inert, shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(as_bytes(data), _dtype(described)).reshape(shape, order=order)


def _dtype(described: Inert) -> np.dtype[Any]:
    code = described.arguments[0]
    dtype = named_dtype(code if isinstance(code, str) else code.name.rpartition(".")[2])
    match described.name, described.states:
        case "numpy.dtype", []:
            return dtype
        case "numpy.dtype", [(3, order, None, None, None, _, _, _)]:
            return dtype if order == "|" else dtype.newbyteorder(order)
        case "numpy.dtype", [(4, order, None, None, None, _, _, _, (_, (unit, int(count), 1, 1)))]:
            return np.dtype(f"{order}{code}[{count}{as_bytes(unit).decode()}]")
    raise ValueError("an unknown dtype")
