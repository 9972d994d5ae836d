"""`save` and `load`: the suffix picks the format, and every error names the file."""

import os
from pathlib import Path
from typing import Any

from trainref.serialization import pickle_file, safetensors_file
from trainref.serialization.errors import DamagedFileError, NewerFormatError
from trainref.serialization.manifest import manifest_in
from trainref.serialization.shard_reader import read_whole
from trainref.serialization.values import check_savable
from trainref.storage import PathArgument, StorePath, locate, storage_of


def save(obj: object, path: PathArgument) -> None:
    """Write `obj` to `path`, with checksums, atomically and synced. A failed save leaves an old file whole.

    `path` may be an s3://, gs:// or az:// URL, here and in `load`.

    A name that ends in `.safetensors` gets that format, which holds a flat dict of tensors and arrays. Any
    other gets Paddle's pickle, which also holds nested dicts, lists, tuples and plain values. Anything else
    is a `TypeError` that says where it stands in `obj`.
    """
    name = as_file_name(path)
    if is_folder_name(name):
        raise ValueError(f"cannot save to {name!r}: expected the name of a file")
    target, is_safetensors = locate(name), _is_safetensors(name)
    try:
        (safetensors_file.check if is_safetensors else check_savable)(obj)
        with storage_of(target).replace(target) as file:
            (safetensors_file.write if is_safetensors else pickle_file.write)(obj, file)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"cannot save {name}: {error}") from error.__cause__


def load(path: PathArgument, return_numpy: bool = False) -> Any:
    """Read a file from `save`, from `paddle.save` or in the safetensors format. No code in it is run.

    Tensors come back as tensors, or as NumPy arrays with `return_numpy`. A file that is cut, altered or
    foreign is a `DamagedFileError`, and one from a later trainref a `NewerFormatError`. The manifest of a
    sharded snapshot gives the whole state, joined from the folder of shards beside it.
    """
    name = as_file_name(path)
    source = locate(name)
    read = safetensors_file.read if _is_safetensors(name) else pickle_file.read
    try:
        with storage_of(source).open(source) as (file, size):
            if not _is_safetensors(name) and (manifest := manifest_in(file, size)):
                return read_whole(manifest, source, return_numpy=return_numpy)
            return read(file, size, return_numpy=return_numpy)
    except (DamagedFileError, NewerFormatError) as error:
        raise type(error)(f"cannot load {name}: {error}") from error.__cause__
    except OSError as error:
        error.filename = error.filename or name  # a failed read does not carry it
        raise


def as_file_name(path: object) -> str:
    """A URL that cannot be used is refused here, before any message can quote it."""
    if not isinstance(path, str | os.PathLike | StorePath):
        raise TypeError(f"path is of type {type(path).__name__}, expected a str or a Path")
    locate(path)
    return str(path) if isinstance(path, StorePath) else os.fsdecode(path)


def is_folder_name(name: str) -> bool:
    location = locate(name)
    return not name or name.endswith(os.sep) or (isinstance(location, StorePath) and not location.key)


def _is_safetensors(name: str) -> bool:
    return Path(name).name.lower().endswith(".safetensors")
