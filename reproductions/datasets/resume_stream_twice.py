"""datasets 5.2.0: with 2 workers and no shuffle, a state that is taken one batch after a resume repeats rows.

The worker whose turn has not come yet is saved as at its start. Needs torchdata. The rows that a shuffle
buffer loses are in resume_shuffled_stream.py.
"""

import sys
from itertools import islice

from datasets import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader


def rows_read(cuts):
    """In an epoch that is read by one loader for each of `cuts`."""
    rows, state = 0, None
    for batches in cuts:
        stream = Dataset.from_dict({"id": range(48)}).to_iterable_dataset(num_shards=4)
        loader = StatefulDataLoader(stream, batch_size=4, num_workers=2)
        if state is not None:
            loader.load_state_dict(state)
        rows += sum(len(batch["id"]) for batch in islice(loader, batches))
        state = loader.state_dict()
    return rows


if __name__ == "__main__":
    once, later, soon = (rows_read(cuts) for cuts in ([6, None], [6, 2, None], [6, 1, None]))
    print(f"rows of 48: {once} with one resume; with a second, {later} after 2 batches and {soon} after 1")
    shown = (once, later, soon) == (48, 48, 60)  # 60: the 3 batches of one worker come again
    print("reproduced" if shown else "not reproduced")
    sys.exit(not shown)
