"""Paddle 3.3.1: with one seed, the loader's tuner changes the shuffled order.

Exits with 0 if that shows.
"""

import numpy as np
import paddle


def order(workers):
    np.random.seed(0)
    paddle.seed(0)
    rows = list(np.arange(16).reshape(16, 1))
    return [batch.item() for batch in paddle.io.DataLoader(rows, shuffle=True, num_workers=workers)]


untuned, again = order(2), order(2)
paddle.incubate.autotune.set_config({"dataloader": {"enable": True, "tuning_steps": 10}})
tuned = order(2)
print("untuned:", untuned)
print("tuned:  ", tuned)
assert untuned == again != tuned
print("reproduced")
