"""datasets 5.2.0: a shuffled stream loses rows when it is resumed, and with 2 workers the resume crashes.

Needs torchdata.
"""

import os
import sys
from itertools import islice

os.environ["HF_HUB_OFFLINE"] = "1"

from datasets import IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader


def rows(shards):
    for shard in shards:
        yield from ({"id": 250 * shard + index} for index in range(250))


def loader(shuffle, workers):
    stream = IterableDataset.from_generator(rows, gen_kwargs={"shards": [0, 1, 2, 3]})
    stream = stream.shuffle(seed=0, buffer_size=100) if shuffle else stream
    return StatefulDataLoader(stream, batch_size=10, num_workers=workers)


def lost(shuffle, workers):
    first, second = loader(shuffle, workers), loader(shuffle, workers)
    batches = list(islice(first, 33))
    second.load_state_dict(first.state_dict())
    try:
        batches += list(second)
    except IndexError:
        return "IndexError"
    return 1000 - len({row for batch in batches for row in batch["id"].tolist()})


if __name__ == "__main__":
    in_order, shuffled = ([lost(shuffle, workers) for workers in (0, 2)] for shuffle in (False, True))
    print(f"rows lost of 1000, with 0 and 2 workers: {in_order} in order, {shuffled} shuffled")
    shown = in_order == [0, 0] and shuffled[0] > 0 and shuffled[1] == "IndexError"
    print("reproduced" if shown else "not reproduced")
    sys.exit(not shown)
