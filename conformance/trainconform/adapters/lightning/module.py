"""The suite's job as a LightningModule."""

from typing import Any

import lightning

from trainconform.pytorch import Job


class Module(lightning.LightningModule):  # type: ignore[misc, unused-ignore]
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job, self.net = job, job.model

    def training_step(self, batch: Any, _index: int) -> Any:
        scale = self.trainer.precision_plugin.scaler.get_scale() if self.job.plan.loss_scale else None
        loss = self.job.loss(self.global_step, batch, loss_scale=scale, average=self._average())
        if self.job.plan.save_every or not self.job.probe.is_timed:
            self.log_dict({"global_step": float(self.global_step), "score": self.job.probe.score})
        return loss

    def _average(self) -> Any:
        """The callback has no accessor for its average, but puts it in the checkpoint that it is given."""
        if not (self.job.plan.average and self.global_step):
            return None
        checkpoint: dict[str, Any] = {"state_dict": None}
        for callback in self.trainer.callbacks:
            if isinstance(callback, lightning.pytorch.callbacks.WeightAveraging):
                callback.on_save_checkpoint(self.trainer, self, checkpoint)
        return checkpoint["state_dict"]

    def configure_optimizers(self) -> Any:
        schedules = [{"scheduler": self.job.scheduler, "interval": "step"}] if self.job.scheduler else []
        return [self.job.optimizer], schedules


class ValidatedModule(Module):
    def validation_step(self, _batch: Any, _index: int) -> None:
        self.log("val_score", self.job.probe.score, batch_size=1)
