"""Trainers that lose work when they end, are interrupted or diverge, or that spoil their log."""

import signal

from faulty.registry import fails
from plain import PlainTrainer


@fails("snapshot.saves-at-end", "expected step 12 among them; actual: [5, 10]")
class ForgetsTheLastStep(PlainTrainer):
    def save_at_the_end(self):
        pass


@fails("snapshot.saves-at-end", "expected step 7 among them; actual: [5]")
class SavesAtTheEndOfTheLastEpochOnly(PlainTrainer):
    def save_at_the_end(self):
        if self.plan.epochs:
            super().save_at_the_end()


@fails("snapshot.saves-at-end", "expected step 3 among them; actual: []")
class SavesAtTheEndOnlyAfterAnotherSave(PlainTrainer):
    def save_at_the_end(self):
        if self.snapshots(self.folder):
            super().save_at_the_end()


@fails("snapshot.keeps-last-good", "actual: none, among [14, 16]")
class SavesNan(PlainTrainer):
    def refuse_divergence(self):
        pass


@fails("snapshot.keeps-last-good", "keep 1; a target of inf")
class NoticesNanAfterSavingIt(PlainTrainer):
    def refuse_divergence(self):
        pass

    def save(self):
        super().save()
        super().refuse_divergence()


@fails("snapshot.keeps-last-good", "a save on failure")
class RescuesNan(PlainTrainer):
    def on_failure(self, error):
        self.refuse_divergence = lambda: None
        super().on_failure(error)


@fails("resume.interrupt", "expected one of step 5; actual: []")
class DiesOfCtrlC(PlainTrainer):
    def heed_ctrl_c(self):
        pass


@fails("resume.interrupt", "actual: step 12")
class IgnoresCtrlC(PlainTrainer):
    def heed_ctrl_c(self):
        signal.signal(signal.SIGINT, signal.SIG_IGN)


@fails("resume.interrupt", "step 5, samples")
class SavesTheMiddleOfAStep(PlainTrainer):
    def heed_ctrl_c(self):
        def save_and_raise(*_):
            self.batches += 1
            self.save()
            raise KeyboardInterrupt

        signal.signal(signal.SIGINT, save_and_raise)


@fails("resume.log-history", "actual: [1, 2, 3, 4, 5, 6, 5, 6,")
class AppendsToItsLog(PlainTrainer):
    def rows_to_keep(self, rows):
        return rows


@fails("resume.log-history", "actual: [9, 10, 11, 12]")
class BeginsItsLogAnew(PlainTrainer):
    def rows_to_keep(self, rows):
        return []


@fails("resume.log-history", "[1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12] are gone")
class ErasesAnotherRunsLog(PlainTrainer):
    def log_path(self):
        return self.folder / "log-0.txt"


@fails("resume.log-history", "[1, 2, 3, 4] are gone")
class OverwritesTheRowsOfItsSteps(ErasesAnotherRunsLog):
    def rows_to_keep(self, rows):
        return super().rows_to_keep(rows) if self.plan.resume else rows[self.plan.steps :]
