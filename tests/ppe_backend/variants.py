"""The adapter for pytorch-pfn-extras, with the options that its known deviations name as cures."""

import torch

from trainconform.adapters.ppe import PpeBackend
from trainconform.adapters.ppe.trainer import Trainer


class _Cured(Trainer):
    suffix = ".pt"

    def model_and_loader(self, plan):
        model, _ = super().model_and_loader(plan)
        dataset = plan.dataset()
        sampler = torch.utils.data.DistributedSampler(dataset, num_replicas=1, rank=0, shuffle=plan.shuffle)
        return model, torch.utils.data.DataLoader(
            dataset, plan.batch_size, sampler=sampler, num_workers=plan.workers
        )


class Cured(PpeBackend):
    known_deviations = None

    def trainer(self):
        return _Cured()
