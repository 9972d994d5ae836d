"""States to save, and a comparison that is exact in types, order and bits."""

import struct
from collections import OrderedDict
from pathlib import Path

import ml_dtypes
import numpy as np

from trainref import Tensor
from trainref.device import to_host

FIXTURES = Path(__file__).parent / "fixtures"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
SAFETENSORS_DTYPES = [*map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8".split()), BFLOAT16]  # noqa: SIM905
DTYPES = [*SAFETENSORS_DTYPES, np.dtype("c16")]


def exactly(value):
    """Plain data that is equal for two states only if they are the same in every way that is promised."""
    if isinstance(value, Tensor):
        return "Tensor", exactly(to_host(value.array))
    if isinstance(value, np.ndarray | np.generic):
        return type(value).__name__, str(value.dtype), value.shape, np.asarray(value).tobytes()
    if isinstance(value, dict):
        return type(value).__name__, [(exactly(key), exactly(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [exactly(item) for item in value]
    if isinstance(value, float):
        return "float", struct.pack("d", value)
    return type(value).__name__, value


def random_bits(shape, dtype, seed=0):
    """Any bit pattern, so NaNs with payloads too."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    raw = np.random.default_rng(seed).integers(0, 2 if dtype.kind == "b" else 256, count, np.uint8)
    return raw.view(dtype).reshape(shape)


# The two samples are what fixtures/version1.* hold: change neither.


def flat_sample():
    return {
        "mask": Tensor(np.array([True, False, True])),
        "weight": Tensor(np.arange(6, dtype=np.float32).reshape(2, 3)),
        "half": Tensor(np.array([1.5, -2.0], BFLOAT16)),
        "counts": np.array([1, 65535], np.uint16),
        "step": Tensor(np.array(7, np.int64)),
        "nothing": np.zeros((0, 2)),
    }


def nested_sample():
    params = OrderedDict(flat_sample())
    params["tied"] = params["weight"]
    return {
        "params": params,
        "pair": ("name", np.array([1j], np.complex128)),
        3: [None, True, -1, 2**80, 0.1, "né", b"\x00.", np.float32(2.5), BFLOAT16.type(3), (), {}],
    }
