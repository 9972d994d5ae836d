"""What the loader's workers and the ranks of a job both need in order to work with other processes."""

import contextlib
import pickle
import sys


def pickle_out_of_band(value: object, min_bytes: int) -> list[memoryview]:
    """Return the value's pickle, followed by uncopied views of its arrays of `min_bytes` or more."""
    arrays: list[memoryview] = []

    def stays_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < min_bytes:
            return True
        arrays.append(buffer.raw())
        return False

    return [memoryview(pickle.dumps(value, protocol=5, buffer_callback=stays_in_band)), *arrays]


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
