"""The safetensors format: a flat dict of tensors, streamed both ways and checksummed on the way.

The safetensors library cannot stream strided arrays or hash what it moves, so the few rules are kept here.
"""

import io
import struct
from typing import Any, BinaryIO, cast

import numpy as np

from trainref.device import current_device
from trainref.serialization.errors import DamagedFileError
from trainref.serialization.foreign import not_this_format
from trainref.serialization.safetensors_header import (
    DTYPE_CODES,
    MAX_HEADER_BYTES,
    METADATA,
    HeaderEntry,
    decode_header,
    encode_header,
    sealed,
)
from trainref.serialization.streams import CHANGED_WHILE_SAVED, HashingReader, HashingWriter, blocks_of
from trainref.serialization.values import DICT_TYPES, check_savable, describe, is_array, type_name
from trainref.tensor import Tensor

_LENGTH = struct.Struct("<Q")
_ADVICE = "use another suffix, such as .pdz"


def check(obj: Any) -> None:
    if type(obj) not in DICT_TYPES:
        raise TypeError(f"obj is {type_name(obj)}, but safetensors holds a dict of tensors; {_ADVICE}")
    check_savable(obj)
    for name, value in obj.items():
        if not isinstance(value, Tensor) and not is_array(value):
            problem = f"is {type_name(value)}, but safetensors holds only tensors and arrays"
        elif type(name) is not str or name == METADATA or name != name.encode(errors="ignore").decode():
            problem = f"needs a key that is valid text, other than {METADATA!r}, in safetensors"
        elif value.dtype.name not in DTYPE_CODES:
            problem = f"has dtype {value.dtype}, which safetensors lacks"
        else:
            continue
        raise TypeError(f"{describe((name,))} {problem}; {_ADVICE}")


def write(obj: Any, file: BinaryIO) -> None:
    arrays = {name: value.array if isinstance(value, Tensor) else value for name, value in obj.items()}
    # With the widest dtypes first, every tensor is aligned for readers that map the file.
    stored_order = sorted(arrays, key=lambda name: -arrays[name].itemsize)
    entries, start = {}, 0
    for name in stored_order:
        array, is_tensor = arrays[name], isinstance(obj[name], Tensor)
        entries[name] = HeaderEntry(name, array.dtype, array.shape, start, start + array.nbytes, is_tensor)
        start += array.nbytes
    header = encode_header([entries[name] for name in arrays])

    def write_data(to: BinaryIO) -> bytes:
        out = HashingWriter(to)
        for name in stored_order:
            _write_little_endian(arrays[name], out)
        return sealed(header, out.finish().hex())

    file.write(_LENGTH.pack(len(header)))
    if file.seekable():
        file.seek(_LENGTH.size + len(header))
        sealed_header = write_data(file)
        file.seek(_LENGTH.size)
        file.write(sealed_header)
    else:  # the header has the data's checksum, so the data is read twice
        file.write(sealed_header := write_data(cast(BinaryIO, _Nowhere())))
        if write_data(file) != sealed_header:
            raise RuntimeError(CHANGED_WHILE_SAVED)


class _Nowhere(io.RawIOBase):
    def write(self, data: Any) -> int:
        return len(data)


def _write_little_endian(array: Any, out: HashingWriter) -> None:
    if array.dtype.byteorder != ">":
        out.write_array(array)
        return
    for block in blocks_of(array):
        out.write_array(block.byteswap())


def read(file: io.RawIOBase, size: int, *, return_numpy: bool) -> object:
    header = _read_header(file, size)
    entries, checksum = decode_header(header)
    stored_order = sorted(entries, key=lambda entry: (entry.start, entry.end))
    data_bytes = size - _LENGTH.size - len(header)
    _check_layout(stored_order, data_bytes)
    source = HashingReader(file, data_bytes)
    state = dict.fromkeys((entry.name for entry in entries), object())
    for name, dtype, shape, start, end, is_tensor in stored_order:
        array: Any = np.ndarray(shape, dtype, source.read_buffer(end - start))
        state[name] = Tensor(current_device().upload(array)) if is_tensor and not return_numpy else array
    if checksum is not None:
        source.verify(checksum)
    return state


def _read_header(file: io.RawIOBase, size: int) -> bytes:
    start = file.read(_LENGTH.size + 1)
    if start[4:] != b"\0\0\0\0{":
        raise not_this_format(file, "a safetensors file")
    (length,) = _LENGTH.unpack_from(start)
    if length > MAX_HEADER_BYTES:
        raise DamagedFileError(f"its header claims {length} bytes; the limit is {MAX_HEADER_BYTES}")
    if length > size - _LENGTH.size:
        raise DamagedFileError(f"it is cut short: its header claims {length} bytes, and the file has {size}")
    file.seek(_LENGTH.size)
    return HashingReader(file, length).read(length)


def _check_layout(stored_order: list[HeaderEntry], data_bytes: int) -> None:
    end = 0
    for entry in stored_order:
        if entry.start != end:
            raise DamagedFileError(f"it is damaged: {entry.name[:100]!r} starts at {entry.start}, not {end}")
        end = entry.end
    if end != data_bytes:
        raise DamagedFileError(f"it is cut short or damaged: it has {data_bytes} bytes of data, not {end}")
