"""Stand-ins for the few functions that Paddle's pickles and ours name.

Nothing that a file names is imported or called. Each known name maps to a method here that checks its
arguments and builds inert data; any other name is refused.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trainref.device import DType
from trainref.device.base import HostArray
from trainref.serialization.dtypes import checked_shape, dtype_from_code
from trainref.serialization.errors import DamagedFileError


@dataclass(slots=True, eq=False)
class Function:
    name: str
    stand_in: Callable[[tuple[object, ...]], object]


@dataclass(slots=True, eq=False)
class Payload:
    """Bytes read straight into the memory that one array will keep."""

    buffer: HostArray
    taken: bool = False


@dataclass(slots=True, eq=False)
class StoredDType:
    """Mutable, because NumPy's pickles give the byte order after the dtype is made."""

    dtype: DType


@dataclass(slots=True, eq=False)
class StoredArray:
    """Mutable, because NumPy's pickles make an empty array and fill it later."""

    array: HostArray | None = None


@dataclass(slots=True, eq=False)
class StoredTensor:
    name: str
    stored: StoredArray


class CopyBudget:
    """A pickle can name one value many times; this keeps the copies in proportion to the file."""

    def __init__(self, file_size: int) -> None:
        self._left = 4 * file_size + 2**20

    def spend(self, byte_count: int) -> None:
        self._left -= byte_count
        if self._left < 0:
            raise DamagedFileError("it repeats its own data until that is over four times the file's size")


class Calls:
    """The meaning of the GLOBAL, REDUCE and BUILD opcodes for one file."""

    def __init__(self, budget: CopyBudget) -> None:
        self._budget = budget
        self._stand_ins = {
            "_codecs.encode": self._latin1_bytes,
            "builtins.bytes": self._empty_bytes,
            "builtins.eval": self._dense_tensor,
            "builtins.tuple": self._tensor,
            "collections.OrderedDict": self._ordered_dict,
            "numpy.dtype": self._dtype,
            "numpy.ndarray": self._whole_array,
            "numpy.core.multiarray._reconstruct": self._unfilled_array,
            "numpy.core.multiarray.scalar": self._scalar,
        }

    def find(self, module: str, name: str) -> Function:
        aliases = {"__builtin__": "builtins", "numpy._core.multiarray": "numpy.core.multiarray"}
        full_name = f"{aliases.get(module, module)}.{name}"
        if full_name not in self._stand_ins:
            raise DamagedFileError(
                f"it asks for {full_name[:100]!r}, and loading runs no code from a file: "
                "only tensors, arrays and plain values are read"
            )
        return Function(full_name, self._stand_ins[full_name])

    def call(self, function: object, arguments: object) -> object:
        if type(function) is not Function or type(arguments) is not tuple:
            raise DamagedFileError("it calls something that is not a function")
        result = function.stand_in(arguments)
        if result is None:
            raise DamagedFileError(
                f"it calls {function.name} as no saved state does, and loading runs no code from a file"
            )
        return result

    def fill(self, target: object, state: object) -> None:
        match target, state:
            case StoredDType(dtype), (3, "<" | ">" | "|" | "=" as order, None, None, None, -1, -1, 0):
                target.dtype = dtype.newbyteorder(order)
            case StoredArray(None), (1, shape, StoredDType(dtype), bool(is_fortran), data):
                target.array = self._numpy_array(shape, dtype, is_fortran, data)
            case _:
                raise DamagedFileError("it sets the state of something that is not a plain array or dtype")

    # Each stand-in returns None for arguments that it does not know.

    def _latin1_bytes(self, arguments: tuple[object, ...]) -> bytes | None:
        match arguments:
            case (str(text), "latin1"):
                self._budget.spend(len(text))
                return text.encode("latin1")
        return None

    def _empty_bytes(self, arguments: tuple[object, ...]) -> bytes | None:
        return None if arguments else b""

    def _ordered_dict(self, arguments: tuple[object, ...]) -> OrderedDict[object, object] | None:
        return None if arguments else OrderedDict()

    def _dense_tensor(self, arguments: tuple[object, ...]) -> StoredArray | None:
        match arguments:
            case ("data", {"data": StoredArray() as stored}):  # Paddle's spelling of a raw DenseTensor
                return stored
        return None

    def _tensor(self, arguments: tuple[object, ...]) -> StoredTensor | None:
        match arguments:
            case ((str(name), StoredArray() as stored),):
                return StoredTensor(name, stored)
        return None

    def _dtype(self, arguments: tuple[object, ...]) -> StoredDType | None:
        match arguments:
            case (str(code),) | (str(code), int(), int()):
                return StoredDType(dtype_from_code(code))
        return None

    def _unfilled_array(self, arguments: tuple[object, ...]) -> StoredArray | None:
        match arguments:
            case (Function(name="numpy.ndarray"), (0,), b"b"):
                return StoredArray()
        return None

    def _whole_array(self, arguments: tuple[object, ...]) -> StoredArray | None:
        match arguments:
            case (shape, StoredDType() as stored, Payload() as payload):
                buffer = self._buffer(payload)
                sizes = checked_shape(shape, stored.dtype, len(buffer))
                return StoredArray(np.ndarray(sizes, stored.dtype, buffer))
        return None

    def _scalar(self, arguments: tuple[object, ...]) -> object:
        match arguments:
            case (StoredDType(dtype), bytes(data)) if len(data) == dtype.itemsize:
                return np.frombuffer(data, dtype)[0]
        return None

    def _numpy_array(self, shape: object, dtype: DType, is_fortran: bool, data: object) -> HostArray:
        buffer = self._buffer(data)
        sizes = checked_shape(shape, dtype, len(buffer))
        array: HostArray = np.ndarray(sizes, dtype, buffer, order="F" if is_fortran else "C")
        return array.astype(dtype.newbyteorder("="), order="C", copy=False)

    def _buffer(self, data: object) -> HostArray:
        if type(data) is Payload and not data.taken:
            data.taken = True
            return data.buffer
        if type(data) is bytes:
            self._budget.spend(len(data))
            return np.frombuffer(data, np.uint8).copy()
        raise DamagedFileError("an array's data is not bytes of its own")
