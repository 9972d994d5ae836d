"""The suite's job as a LightningModule."""

from typing import Any

import lightning
import torch

from trainconform.adapters.torch.model import report_step
from trainconform.backend import Arrays, Plan, Probe
from trainconform.pytorch import build_model, read_weights


class Module(lightning.LightningModule):  # type: ignore[misc, unused-ignore]
    def __init__(self, plan: Plan, probe: Probe | None = None) -> None:
        super().__init__()
        self.plan, self.probe = plan, probe
        self.net = build_model(plan.net, "cpu", plan.dropout)

    def weights(self) -> Arrays:
        return read_weights(self.net, "cpu")

    def training_step(self, batch: Any, _index: int) -> Any:
        assert self.probe is not None
        ids, inputs, targets = batch
        report_step(self.probe, self.global_step, ids, self.net, self.trainer.optimizers[0])
        self.log_dict({"global_step": float(self.global_step), "score": self.probe.score})
        return torch.nn.functional.mse_loss(self.net(torch.as_tensor(inputs)), torch.as_tensor(targets))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), self.plan.learning_rate)
        if not self.plan.halve_every:
            return optimizer
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, self.plan.halve_every, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
