"""Accelerate 1.16.0, torchdata 0.11.0: another worker count is refused with a bare AssertionError."""

import sys

from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import DataLoader


def loader(workers):
    loading = DataLoaderConfiguration(use_stateful_dataloader=True)
    accelerator = Accelerator(cpu=True, dataloader_config=loading)
    return accelerator.prepare(DataLoader(range(32), batch_size=4, num_workers=workers))


def resume(state, workers):
    resumed = loader(workers)
    resumed.load_state_dict(state)
    try:
        return f"{len(list(resumed))} batches"
    except AssertionError as error:
        return repr(error)


if __name__ == "__main__":
    first = loader(2)
    batches = iter(first)
    next(batches)
    same, other = (resume(first.state_dict(), workers) for workers in (2, 1))
    print(f"resumed with 2 workers: {same}; with 1: {other}")
    shown = (same, other) == ("7 batches", "AssertionError()")
    print("reproduced" if shown else "not reproduced")
    sys.exit(not shown)
