"""MMEngine 0.10.7: loader workers draw the same random numbers in every epoch. Exits with 0 if they do."""

import random

from mmengine.runner import Runner
from mmengine.utils.dl_utils import set_multi_processing


class Noise:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return random.random()


def two_epochs(**settings):
    settings |= {"dataset": Noise(), "sampler": {"type": "DefaultSampler"}, "num_workers": 2}
    loader = Runner.build_dataloader(settings, seed=0)
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        yield list(loader)


set_multi_processing()  # as the Runner does
first, second = two_epochs()
print(f"the first epoch draws {first}, and the second {second}")
assert first == second
first, second = two_epochs(persistent_workers=True)
assert first != second
print("reproduced")
