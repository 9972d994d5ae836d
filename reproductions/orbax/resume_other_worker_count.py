"""Grain 0.2.19: mp_prefetch does not check a state's worker count, and fails on a look-up."""

import sys

import grain


def batches(workers):
    rows = grain.MapDataset.range(32).batch(4).to_iter_dataset()
    return iter(rows.mp_prefetch(grain.MultiprocessingOptions(workers)))


def resume(state, workers):
    resumed = batches(workers)
    try:
        resumed.set_state(state)
        return f"{len(list(resumed))} batches"
    except LookupError as error:
        return repr(error)


if __name__ == "__main__":
    first = batches(2)
    for _ in range(3):
        next(first)
    state = first.get_state()
    same, one, none = (resume(state, workers) for workers in (2, 1, 0))
    print(f"resumed with 2 workers: {same}; with 1: {one}; with 0: {none}")
    shown = same == "5 batches" and one.startswith("IndexError('list") and none == "KeyError('next_index')"
    print("reproduced" if shown else "not reproduced")
    sys.exit(not shown)
