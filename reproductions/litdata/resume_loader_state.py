"""litdata 0.2.78: with workers, a second resume within the second epoch loses and repeats rows.

Only the workers learn the restored epoch, so the resumed loader's next state says epoch 1.
"""

import copy
import sys
import tempfile
from itertools import islice

from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache


def different_rows(folder, cuts):
    """In the second epoch, if it is read by one loader for each of `cuts`."""
    rows, state = [], None
    for batches in cuts:
        loader = StreamingDataLoader(StreamingDataset(folder, shuffle=True), batch_size=4, num_workers=2)
        if state is None:
            list(loader)
        else:
            loader.load_state_dict(state)
        rows += [row for batch in islice(loader, batches) for row in batch.tolist()]
        state = copy.deepcopy(loader.state_dict())
    return len(set(rows))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cache = Cache(folder, chunk_size=12)
        for index in range(48):
            cache[index] = index
        cache.done()
        cache.merge()
        once, twice = different_rows(folder, [6, None]), different_rows(folder, [6, 1, None])
    print(f"different rows of 48: {once} with one resume, {twice} with two")
    shown = twice < once == 48
    print("reproduced" if shown else "not reproduced")
    sys.exit(not shown)
