import numpy as np
import pytest


class Filled:
    def __init__(self, count, shape):
        self.count, self.shape = count, shape

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full(self.shape, index, np.float32)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("count", "shape", "batch_size"), [(32768, (10,), 64), (1024, (3, 224, 224), 32)], ids=["rows", "images"]
)
def test_epoch(benchmark, framework, count, shape, batch_size, workers):
    benchmark.group = f"Epoch of {count} samples of shape {shape}, {workers} workers"
    loader = framework.io.DataLoader(Filled(count, shape), batch_size=batch_size, num_workers=workers)
    assert benchmark.pedantic(lambda: sum(batch.shape[0] for batch in loader), rounds=5) == count
