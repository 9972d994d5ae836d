"""torch 2.13.0's strict deviations, by clause: `python strict.py loader.no-short-epoch [CLAUSE ...]`.

It exits with 0 if each shows.
"""

import sys

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset


def error_of(action):
    try:
        action()
    except Exception as error:
        print(f"raised {error!r}")
        return error
    return None


def rejected_load_changes_nothing():
    layer = torch.nn.Linear(2, 2)
    state = {"weight": torch.full([2, 2], 7.0), "bias": torch.zeros(3)}
    return error_of(lambda: layer.load_state_dict(state)) and (layer.weight == 7).all()


def crosses_modes():
    eager, in_place = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    in_place.compile(backend="aot_eager")
    eager.load_state_dict(in_place.state_dict())
    wrapped = torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")
    return "_orig_mod.weight" in str(error_of(lambda: eager.load_state_dict(wrapped.state_dict())))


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


def shows(clause):
    shown = globals()[clause.partition(".")[2].replace("-", "_")]()
    print(f"{clause}: {'reproduced' if shown else 'not reproduced'}", flush=True)
    return shown


results = [shows(clause) for clause in sys.argv[1:]]
sys.exit(not all(results) if results else __doc__)
