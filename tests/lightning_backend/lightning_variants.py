"""The Lightning adapter with other documented options."""

from torch.utils.data import DataLoader

from trainconform.adapters.lightning import LightningBackend
from trainconform.adapters.lightning.trainer import Trainer


class PlainLoaderTrainer(Trainer):
    def loader(self, plan):
        return DataLoader(plan.dataset(), plan.batch_size, plan.shuffle, num_workers=plan.workers)


class PlainLoader(LightningBackend):
    known_deviations = None

    def trainer(self):
        return PlainLoaderTrainer()
