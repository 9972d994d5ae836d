"""Accelerate 1.16.0: a stateful loader that is restored inside a shuffled epoch goes on in another order.

Needs torchdata. Exits with 0 if that shows, and use_seedable_sampler=True cures it.
"""

import tempfile

from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, set_seed
from torch.utils.data import DataLoader


def start(seedable):
    set_seed(0)
    loading = DataLoaderConfiguration(use_stateful_dataloader=True, use_seedable_sampler=seedable)
    accelerator = Accelerator(cpu=True, dataloader_config=loading)
    return accelerator, accelerator.prepare(DataLoader(range(16), 4, shuffle=True))


def samples_seen(seedable):
    with tempfile.TemporaryDirectory() as folder:
        accelerator, loader = start(seedable)
        batches = iter(loader)
        before = [*next(batches).tolist(), *next(batches).tolist()]
        accelerator.save_state(folder)
        accelerator, loader = start(seedable)
        accelerator.load_state(folder)
        return sorted(before + [sample for batch in loader for sample in batch.tolist()])


default, seedable = samples_seen(False), samples_seen(True)
print("the epoch's samples:", default)
assert default != seedable == list(range(16))
print("reproduced")
