"""Saves that are sound until training goes on beside them."""

import shutil

from faulty.crashes import Trusting
from faulty.registry import fails
from plain import PlainTrainer
from plain.savers import ForksItsWriter, KeepsAPointer, WritesSideBySide

CLAUSE = "crash.kill-during-background-save"


@fails(CLAUSE, "expected step 2 or 4 or 6 or 7; actual: step 0")
class RotatesAsItHandsOver(PlainTrainer):
    def save(self):
        self.wait()
        for snapshot in self.doomed([*self.oldest_first(), None]) if self.plan.background else ():
            shutil.rmtree(snapshot.path.rename(self.folder / "trash"))
        super().save()

    def lock(self):
        shutil.rmtree(self.folder / "trash", ignore_errors=True)


@fails(CLAUSE, "killed after `rename pointer to latest`; a restart the restart: expected it succeeds")
class PointsAsItHandsOver(KeepsAPointer):
    def save(self):
        self.wait()
        if self.plan.background:
            self.point_to(self.done)
        super().save()


@fails(CLAUSE, "killed after `make the folder step-4`")
class ForksAWriterThatHasNoDraft(ForksItsWriter, Trusting):
    def draft_for(self, path):
        return path if self.plan.background else super().draft_for(path)


@fails(CLAUSE, "expected step 7; actual: step 4")
class LetsALateWriterDeleteANewerSave(WritesSideBySide):
    def commit(self, draft, path):
        super().commit(draft, path)
        self.last_written = path

    def doomed(self, snapshots):
        return super().doomed(sorted(snapshots, key=lambda each: each.path == self.last_written))
