"""Paddle 3.3.1: a dataset's error reaches the consumer without its message; with no workers, it hangs.

Exits with 0 if that shows.
"""

import multiprocessing

import numpy as np
import paddle


class Samples(paddle.io.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 5:
            raise ValueError("sample 5 is bad")
        return np.array([index])


def read_epoch(workers):
    list(paddle.io.DataLoader(Samples(), num_workers=workers, use_shared_memory=False))


reader = multiprocessing.get_context("fork").Process(target=read_epoch, args=(0,))
reader.start()
reader.join(5)
hung = reader.is_alive()
reader.kill()
print("with no workers, still waiting after 5 s:", hung)

seen = None
try:
    read_epoch(2)
except Exception as error:
    seen = error
print(f"with two, the consumer got {seen!r}")
assert hung
assert "sample 5" not in str(seen)
print("reproduced")
