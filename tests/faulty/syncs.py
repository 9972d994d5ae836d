"""Saves that survive every kill, but not a power cut or a disk that fails a sync."""

import contextlib
import os
import pickle
from functools import partial

from faulty.crashes import Trusting
from faulty.registry import fails
from plain import PlainTrainer
from plain.savers import HasTwoSlots, KeepsAPointer, KeepsEverySnapshot

fails_a_power_cut = partial(fails, "crash.power-cut", needs_strace=True)
fails_a_sync_error = partial(fails, "crash.sync-error", needs_strace=True)


@fails_a_power_cut("the save at step 2 is done; a power cut after `rename draft to step-2`, in which every")
class KeepsEverySnapshotAndSyncsNone(KeepsEverySnapshot):
    """It deletes nothing, so only a restart shows what it loses."""

    def sync(self, path):
        pass


@fails_a_power_cut("a power cut after `rename draft to step-2`, in which each unsynced file")
class SyncsAfterTheRename(Trusting):
    def sync(self, path):
        if path.is_dir():
            super().sync(path)

    def commit(self, draft, path):
        super().commit(draft, path)
        for part in sorted(path.iterdir()):
            super().sync(part)


@fails_a_power_cut("in which everything unsynced is lost; a restart the restart: expected it succeeds")
class ForgetsToSyncTheDraftFolder(Trusting):
    def sync(self, path):
        if path.name != "draft":
            super().sync(path)


@fails_a_power_cut("it raised ValueError: invalid literal")
class ForgetsToSyncItsPointer(KeepsAPointer):
    def sync(self, path):
        if path.name != "pointer":
            super().sync(path)


@fails_a_power_cut("in which only the deletions reach the disk")
class DeletesBeforeItSyncsTheRename(PlainTrainer):
    def commit(self, draft, path):
        super().commit(draft, path)
        self.rotate()


@fails_a_power_cut("a background save every 2, keep 1; the save at step 4 is done")
class SyncsNothingInTheBackground(PlainTrainer):
    def sync(self, path):
        if not self.plan.background:
            super().sync(path)


@fails_a_power_cut("is only partly written")
class TrustsAMarkAtTheEndOfItsSlot(HasTwoSlots):
    """A kill cannot leave the end of a file without its middle."""

    flags = os.O_TRUNC

    def write(self, step, state):
        super().write(step, state)
        self.sync(self.newest().path)

    def payload(self, path):
        stored = path.read_bytes()
        is_whole = len(stored) == 12 + int.from_bytes(stored[4:8]) and stored[12:13] == pickle.PROTO
        return stored[12:] if is_whole else b""

    def is_sound(self, snapshot):
        return True


@fails_a_sync_error("`sync draft/weights.npz` fails with EIO; the run returns as if it had saved; what that")
class IgnoresAFailedSync(PlainTrainer):
    def sync(self, path):
        with contextlib.suppress(OSError):
            super().sync(path)


@fails_a_sync_error("`sync draft/weights.npz` fails with EIO; the run returns as if it had saved; what that")
class RetriesAFailedSync(PlainTrainer):
    def sync(self, path):
        try:
            super().sync(path)
        except OSError:
            super().sync(path)


@fails_a_sync_error("`sync .` fails with EIO; the run returns as if it had saved; what that")
class IgnoresEveryErrorOnItsFolder(PlainTrainer):
    """It means to allow for filesystems that cannot sync a folder."""

    def sync(self, path):
        with contextlib.suppress(*[OSError] * (path == self.folder)):
            super().sync(path)


@fails_a_sync_error("`sync .` fails with EIO; the run raises; what that sync should have written is lost")
class RotatesWhateverHappens(PlainTrainer):
    def write(self, step, state):
        try:
            super().write(step, state)
        finally:
            self.rotate()


@fails_a_sync_error(
    "in the background save at step 4, `sync draft/weights.npz` fails with EIO; the run returns"
)
class DropsTheWritersSyncError(PlainTrainer):
    def wait(self):
        if self.writing:
            self.writing.exception()
