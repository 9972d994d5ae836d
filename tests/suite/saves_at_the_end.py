"""A correct backend that, as several frameworks do, also saves when its job ends."""

from plain import PlainBackend, PlainTrainer


class Trainer(PlainTrainer):
    def loop(self):
        super().loop()
        if self.plan.save_every and self.done % self.plan.save_every:
            self.save()


class Backend(PlainBackend):
    def trainer(self):
        return Trainer()
