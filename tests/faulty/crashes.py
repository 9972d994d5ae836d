import contextlib
import ctypes
import errno
import io
import os
import shutil
import signal
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from faulty.registry import fails
from plain import PlainTrainer
from trainconform.backend import Snapshot

libc = ctypes.CDLL(None, use_errno=True)


class Trusting(PlainTrainer):
    def is_sound(self, snapshot):
        return True


@fails("crash.kill-during-save", "killed after `make the folder step-4`")
class WritesInPlace(Trusting):
    def draft_for(self, path):
        return path


@fails("crash.kill-during-save", "killed inside `write step-4/weights.npz`, at byte 1;")
class TakesAnyBytesForAFile(WritesInPlace):
    """Only a cut in the middle of a write shows it."""

    def state(self):
        return dict(reversed(super().state().items()))

    def is_sound(self, snapshot):
        return (snapshot.path / "weights.npz").exists() and (snapshot.path / "weights.npz").stat().st_size


@fails("crash.kill-during-save", "`write step-4/weights.npz`, at byte 1;", needs_strace=True)
class WritesInPlaceInNativeCode(WritesInPlace):
    """Without strace, the limit on file size reaches it."""

    def is_sound(self, snapshot):
        sizes = [path.stat().st_size for path in snapshot.path.iterdir()]
        return PlainTrainer.is_sound(self, snapshot) or sizes == [1]

    def write_part(self, path, arrays):
        np.savez(buffer := io.BytesIO(), **arrays)
        unwritten = buffer.getvalue()
        descriptor = libc.open(bytes(path), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        while unwritten:
            unwritten = unwritten[libc.write(descriptor, unwritten, len(unwritten)) :]
        libc.close(descriptor)


@fails("crash.kill-during-save", "killed after `create latest`", needs_strace=True)
class RewritesAPointerInNativeCode(PlainTrainer):
    """Python's audit hooks see none of it, and the file is smaller than those before it."""

    def rotate(self):
        descriptor = libc.open(bytes(self.folder / "latest"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        libc.write(descriptor, b"%04d" % self.done, 4)
        libc.close(descriptor)
        super().rotate()

    def resume(self):
        int((self.folder / "latest").read_text())
        super().resume()


@fails("crash.kill-during-save", "with the temporary folder on another filesystem")
class StagesInTheTemporaryFolder(Trusting):
    def draft_for(self, path):
        return Path(tempfile.mkdtemp())

    def commit(self, draft, path):
        shutil.move(draft, path)


@fails("crash.kill-during-save", "keep 2; in the save at step 6")
class TripsOverAHalfDeletedSnapshot(PlainTrainer):
    """Only a full window shows it."""

    def resume(self):
        for snapshot in self.oldest_first():
            self.read(snapshot, "adam"), self.read(snapshot, "weights"), self.read(snapshot, "progress")
        super().resume()


@fails("crash.kill-during-save", "FileExistsError")
class TripsOverItsOwnDraft(PlainTrainer):
    """The restart begins well, and dies at its first save."""

    def draft_for(self, path):
        super().draft_for(path).mkdir()
        return super().draft_for(path)


@fails("crash.kill-during-save", "expected step 2 or 4; actual: step 0")
class StartsOverAfterAKill(PlainTrainer):
    def resume(self):
        if not (self.folder / "draft").exists():
            super().resume()


@fails("crash.never-zero-snapshots", "`delete step-2/weights.npz`")
class DeletesBeforeWriting(PlainTrainer):
    def write(self, step, state):
        for snapshot in self.doomed([*self.oldest_first(), None]):
            shutil.rmtree(snapshot.path)
        super().write(step, state)


@fails("crash.write-error-reported", "the folder becomes read-only")
class SwallowsARefusal(PlainTrainer):
    def write(self, step, state):
        with contextlib.suppress(PermissionError):
            super().write(step, state)


@fails("crash.write-error-reported", "in the background save")
class DropsTheWritersError(PlainTrainer):
    def wait(self):
        if self.writing:
            self.writing.exception()


@fails("crash.write-error-reported", "the disk is full at byte 0")
class IgnoresAShortWrite(PlainTrainer):
    def write_part(self, path, arrays):
        np.savez(buffer := io.BytesIO(), **arrays)
        with path.open("wb") as file:
            libc.write(file.fileno(), buffer.getvalue(), len(buffer.getvalue()))


@fails("crash.write-error-reported", "fails with EACCES", needs_strace=True)
class IgnoresAFailedNativeRename(PlainTrainer):
    def commit(self, draft, path):
        libc.rename(bytes(draft), bytes(path))


@fails("crash.write-error-keeps-previous", "expected step 2 or 4; actual: step 0")
class MakesRoomFirst(DeletesBeforeWriting):
    pass


@fails("crash.write-error-keeps-previous", "the disk is full after `create index`")
class RewritesItsIndex(PlainTrainer):
    def rotate(self):
        (self.folder / "index").write_text(str(self.done))
        super().rotate()

    def resume(self):
        int((self.folder / "index").read_text())
        super().resume()


@fails("crash.truncated-newest", "it raised BadZipFile")
class HasNoFallback(Trusting):
    pass


@fails("crash.truncated-newest", "expected a warning; actual: nothing")
class FallsBackInSilence(PlainTrainer):
    def warn(self, text):
        pass

    def restore(self, snapshot):
        print(f"Resuming from {snapshot.path}")
        super().restore(snapshot)


@fails("crash.bit-flip", "weights that the restart begins with: expected w0[")
class SkipsTheChecksum(PlainTrainer):
    def __init__(self):
        zipfile.ZipExtFile._update_crc = lambda *_: None


@fails("crash.bit-flip", "weights that the restart begins with: expected w0[")
class ResumesFromAnUnlistedCopy(SkipsTheChecksum):
    def rotate(self):
        shutil.copytree(self.newest().path, self.folder / "last", dirs_exist_ok=True)

    def restore(self, snapshot):
        super().restore(Snapshot(snapshot.step, self.folder / "last"))


@fails("crash.missing-part", "step-8/adam.npz is removed; a restart that gives no warning step 9, weights")
class GoesOnWithoutItsOptimizer(PlainTrainer):
    def read(self, snapshot, name):
        absent = name == "adam" and not (snapshot.path / "adam.npz").exists()
        return self.adam.state if absent else super().read(snapshot, name)


@fails("crash.missing-part", "actual: step 0")
class StartsOverWithoutItsIndex(RewritesItsIndex):
    def resume(self):
        if (self.folder / "index").exists():
            super().resume()


@fails("crash.no-litter", "cut files in the temporary folder, after each kill")
class LittersTheTemporaryFolder(StagesInTheTemporaryFolder):
    pass


@fails("crash.no-litter", "expected no growth")
class NamesDraftsAtRandom(PlainTrainer):
    def draft_for(self, path):
        return Path(tempfile.mkdtemp(dir=self.folder))


@fails("crash.synced-before-delete", "step-4/adam.npz was not synced", needs_strace=True)
class NeverSyncs(PlainTrainer):
    def sync(self, path):
        pass


@fails("crash.synced-before-delete", "actual: step-4 was in a folder that was not synced", needs_strace=True)
class ForgetsToSyncTheRename(PlainTrainer):
    def sync(self, path):
        if path != self.folder:
            super().sync(path)


@fails("crash.synced-before-delete", "step-4/weights.npz did not exist yet", needs_strace=True)
class SyncsAfterDeleting(DeletesBeforeWriting):
    pass


@fails("crash.synced-before-delete", "actual: saved was in a folder that was not synced", needs_strace=True)
class ForgetsToSyncTheParent(PlainTrainer):
    """It makes the snapshots' folder as it starts, long before the save that is judged."""

    def loop(self):
        self.folder /= "saved"
        self.folder.mkdir(exist_ok=True)
        super().loop()

    def snapshots(self, directory):
        return super().snapshots(directory if directory.name == "saved" else directory / "saved")


@fails("crash.write-error-reported", "in the background save at step 2, `rename draft", needs_strace=True)
class IgnoresAFailedRenameInTheBackground(PlainTrainer):
    def commit(self, draft, path):
        with contextlib.suppress(*[PermissionError] * self.plan.background):
            draft.rename(path)


@fails("crash.write-error-reported", "fails with ENOSPC", needs_strace=True)
class SwallowsAFullDiskAlone(PlainTrainer):
    """A limit on file size gives another error."""

    def write(self, step, state):
        try:
            super().write(step, state)
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


@fails(
    "crash.write-error-reported", "the folder becomes read-only (EACCES) the run: expected it comes to an end"
)
class DiesOfARefusal(PlainTrainer):
    def write(self, step, state):
        try:
            super().write(step, state)
        except PermissionError:
            os.kill(os.getpid(), signal.SIGKILL)


@fails("crash.second-writer", "expected step 6; actual: step 10")
class TakesNoLock(PlainTrainer):
    def lock(self):
        pass
