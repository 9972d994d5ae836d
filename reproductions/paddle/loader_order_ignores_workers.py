"""Paddle 3.3.1: with one seed, the shuffled order depends on whether there are workers.

Exits with 0 if that shows.
"""

import numpy as np
import paddle


def order(workers):
    np.random.seed(0)
    paddle.seed(0)
    rows = list(np.arange(16).reshape(16, 1))
    return [batch.item() for batch in paddle.io.DataLoader(rows, shuffle=True, num_workers=workers)]


alone, again, with_worker = order(0), order(0), order(1)
print("no worker: ", alone)
print("one worker:", with_worker)
assert alone == again != with_worker
print("reproduced")
