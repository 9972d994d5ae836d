"""`save` and `load`: the suffix picks the format, and every error names the file."""

import io
import os
from pathlib import Path
from typing import Any

from trainref.serialization import pickle_file, safetensors_file
from trainref.serialization.atomic import atomic_write
from trainref.serialization.errors import DamagedFileError, NewerFormatError
from trainref.serialization.manifest import manifest_in
from trainref.serialization.shard_reader import read_whole
from trainref.serialization.values import check_savable


def save(obj: object, path: str | os.PathLike[str]) -> None:
    """Write `obj` to `path`, with checksums, atomically and synced. A failed save leaves an old file whole.

    A name that ends in `.safetensors` gets that format, which holds a flat dict of tensors and arrays. Any
    other gets Paddle's pickle, which also holds nested dicts, lists, tuples and plain values. Anything else
    is a `TypeError` that says where it stands in `obj`.
    """
    name = as_file_name(path)
    if name.endswith(os.sep) or not name:
        raise ValueError(f"cannot save to {name!r}: expected the name of a file")
    is_safetensors = _is_safetensors(name)
    try:
        (safetensors_file.check if is_safetensors else check_savable)(obj)
        with atomic_write(name) as file:
            (safetensors_file.write if is_safetensors else pickle_file.write)(obj, file)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot save {name}: {error}") from error.__cause__


def load(path: str | os.PathLike[str], return_numpy: bool = False) -> Any:
    """Read a file from `save`, from `paddle.save` or in the safetensors format. No code in it is run.

    Tensors come back as tensors, or as NumPy arrays with `return_numpy`. A file that is cut, altered or
    foreign is a `DamagedFileError`, and one from a later trainref a `NewerFormatError`. The manifest of a
    sharded snapshot gives the whole state, joined from the folder of shards beside it.
    """
    name = as_file_name(path)
    read = safetensors_file.read if _is_safetensors(name) else pickle_file.read
    try:
        with io.FileIO(name) as file:
            size = os.fstat(file.fileno()).st_size
            if not _is_safetensors(name) and (manifest := manifest_in(file, size)):
                return read_whole(manifest, Path(name), return_numpy=return_numpy)
            return read(file, size, return_numpy=return_numpy)
    except (DamagedFileError, NewerFormatError) as error:
        raise type(error)(f"cannot load {name}: {error}") from error.__cause__
    except OSError as error:
        error.filename = error.filename or name  # a failed read does not carry it
        raise


def as_file_name(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is of type {type(path).__name__}, expected a str or a Path")
    return os.fsdecode(path)


def _is_safetensors(name: str) -> bool:
    return Path(name).name.lower().endswith(".safetensors")
