"""Run by a test, with real Paddle: load each named file of a folder, and save it again."""

import sys
from unittest import mock

import numpy as np
import paddle
from paddle.framework import io_utils

folder, *names = sys.argv[1:]
for name in names:
    for protocol in (2, 3, 4):
        paddle.save(paddle.load(f"{folder}/{name}"), f"{folder}/{protocol}-{name}", protocol=protocol)

weights = paddle.load(f"{folder}/weights.pdparams")
assert weights["bfloat16"].dtype == paddle.bfloat16
owner = paddle.to_tensor(np.ones(3, np.float32))  # its DenseTensor dies with it
paddle.save({"raw": [owner.value().get_tensor()]}, f"{folder}/dense")

# Paddle's own splitting code, with the threshold that it computes through `int` lowered from 1 GiB.
with mock.patch.object(io_utils, "int", lambda count: min(int(count), 500), create=True):
    paddle.save(weights, f"{folder}/split", protocol=2)
