"""A trainer whose background saves are written by a fork."""

import multiprocessing

from plain.trainer import PlainTrainer


class ForkingTrainer(PlainTrainer):
    def save(self):
        if not self.plan.background:
            return super().save()
        self.wait()
        fork = multiprocessing.get_context("fork")
        self.writing = fork.Process(target=lambda: self.write(self.done, self.state()))
        return self.writing.start()

    def wait(self):
        if self.writing:
            self.writing.join()
