"""Lightning with its own seeding of a loader's workers, which is not the default."""

from trainconform.adapters.lightning import LightningBackend
from trainconform.adapters.lightning.trainer import Setup


class SeededWorkers(LightningBackend):
    options = (*LightningBackend.options, "seed_everything(workers=True).")
    setup = Setup(seeds_workers=True)
