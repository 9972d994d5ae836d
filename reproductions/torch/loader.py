"""torch 2.13.0's DataLoader."""

import torch
from cases import main
from torch.utils.data import DataLoader, Dataset, IterableDataset


class Samples(Dataset):
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(index)


def epoch(dataset, workers=0):
    torch.manual_seed(0)
    return [batch.item() for batch in DataLoader(dataset, num_workers=workers)]


def draws_ignore_workers():
    none, one, again, two = (epoch(Samples(lambda _: torch.rand(())), count) for count in (0, 1, 1, 2))
    return none != one == again != two


def stream_not_duplicated():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(3))

    return sorted(epoch(Stream(), workers=2)) == [0, 0, 1, 1, 2, 2]


def no_short_epoch():
    stray = Samples(lambda index: next(iter([])) if index == 5 else index)
    return epoch(stray) == epoch(stray, workers=2) == [0, 1, 2, 3, 4]


main(globals())
