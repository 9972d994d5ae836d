"""Faults that show only on an object store."""

import contextlib
import io
import pickle
import tempfile
from itertools import islice
from pathlib import Path

from faulty.registry import fails
from plain.bucket import BucketTrainer, client
from trainconform.backend import Snapshot


@fails("store.resumes", "in pages of 2; a restart to 16 where the restart begins")
class ReadsOnePage(BucketTrainer):
    def pages(self):
        return islice(super().pages(), 1)


@fails("store.resumes", "in pages of 2; a restart to 16 snapshots left")
class RotatesByOnePage(BucketTrainer):
    is_rotating = False

    def pages(self):
        return islice(super().pages(), 1 if self.is_rotating else None)

    def rotate(self):
        self.is_rotating = True
        super().rotate()


@fails("store.resumes", "expected step 12; actual: step 8")
class TakesTheLastKey(BucketTrainer):
    def resume(self):
        self.restore(self.snapshots(self.folder)[-1])


@fails("store.resumes", "expected step 12; actual: step 0")
class RemembersOnItsOwnDisk(BucketTrainer):
    """Any one of its notes would do."""

    def notes(self):
        name = self.prefix.replace("/", "-")
        return [folder / name for folder in (Path.cwd(), Path.home(), Path(tempfile.gettempdir()))]

    def commit(self, step):
        super().commit(step)
        for path in self.notes():
            path.touch()

    def resume(self):
        if any(path.exists() for path in self.notes()):
            super().resume()


@fails("store.transient-errors", "it returned, and the snapshot is not whole")
class ShrugsOffServerErrors(BucketTrainer):
    """It reports a refusal, and so passes crash.write-error-reported."""

    def write(self, step, state):
        try:
            super().write(step, state)
        except client().exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] < 500:
                raise


@fails("store.transient-errors", "/done` takes effect, but its reply is lost")
class TakesItsOwnWriteForARival(BucketTrainer):
    """The retry of a conditional write meets the object that the first attempt made."""

    def commit(self, step):
        try:
            self.request("put_object", f"step-{step}/done", Body=b"", IfNoneMatch="*")
        except client().exceptions.ClientError as error:
            if error.response["Error"]["Code"] != "PreconditionFailed":
                raise
            self.delete(f"step-{step}/done")


@fails("store.transient-errors", "what the user is told: expected an error or a warning")
class TakesAFailedReadForDamage(BucketTrainer):
    def is_sound(self, snapshot):
        with contextlib.suppress(Exception):
            return super().is_sound(snapshot)
        return False

    def warn(self, text):
        pass


class _Careless(BucketTrainer):
    """It makes no request before it lists."""

    def lock(self):
        pass

    def check_owner(self):
        pass

    def names(self):
        try:
            return super().names()
        except Exception as error:
            if self.means_empty(error):
                return []
            raise


@fails("store.unreachable", "every request is refused with 403")
class TakesAnyErrorForEmpty(_Careless):
    def means_empty(self, error):
        return True


@fails("store.unreachable", "every connection is dropped")
class WorksOffline(_Careless):
    def means_empty(self, error):
        return not isinstance(error, client().exceptions.ClientError)


@fails("store.unreachable", "every listing is refused with 403")
class ChecksOnlyThatItCanWrite(TakesAnyErrorForEmpty):
    def lock(self):
        self.put("owner", b"")


@fails("store.no-orphan-uploads", "expected no growth; actual: [1, 2, 3]")
class NeverAborts(BucketTrainer):
    def abort_uploads(self):
        pass


@fails("store.no-orphan-uploads", "expected no growth; actual: [1, 2, 3]")
class AbortsOnlyOnAnError(NeverAborts):
    def write(self, step, state):
        earlier = self.uploads()
        try:
            super().write(step, state)
        except BaseException:
            for name, upload in set(self.uploads()) - set(earlier):
                self.request("abort_multipart_upload", name, UploadId=upload)
            raise


class _OneObject(BucketTrainer):
    one_slot = True

    def write(self, step, state):
        self.put("draft", pickle.dumps(state))
        self.replace("draft", "last")

    def replace(self, source, name):
        self.request("copy_object", name, CopySource=f"{self.bucket}/{self.prefix}{source}")
        self.delete(source)

    def snapshots(self, directory):
        if "last" in self.names() if self.bucket else (directory / "last").exists():
            return [
                Snapshot(self.read(Snapshot(0, directory / "last"), "progress")["done"], directory / "last")
            ]
        return []

    def read(self, snapshot, name):
        return pickle.load(io.BytesIO(self.get("last") if self.bucket else snapshot.path.read_bytes()))[name]


@fails("crash.never-zero-snapshots", "killed after `DELETE last`")
class DeletesAndThenCopies(_OneObject):
    """Its stand-in for an atomic rename."""

    def replace(self, source, name):
        self.delete(name)
        super().replace(source, name)


@fails("crash.kill-during-save", "of 12 MiB; in the save at step 4, killed after `DELETE last`")
class MakesRoomForALargeUpload(_OneObject):
    def write(self, step, state):
        if len(data := pickle.dumps(state)) > 1 << 20:
            self.delete("last")
        self.put("last", data)


@fails("crash.write-error-keeps-previous", "`PUT step-4/done` is refused")
class RotatesAfterARefusal(BucketTrainer):
    def commit(self, step):
        try:
            super().commit(step)
        finally:
            self.delete(f"step-{step - 2 * self.plan.keep}/done")


@fails("crash.write-error-reported", "it returned, and the snapshot is not whole")
class OnlyLogsARefusal(BucketTrainer):
    def write(self, step, state):
        try:
            super().write(step, state)
        except client().exceptions.ClientError as error:
            self.warn(str(error))


@fails("crash.second-writer", "where the restart begins")
class SharesItsPrefix(BucketTrainer):
    def check_owner(self):
        pass


@fails("snapshot.spares-other-files", "run-old/step-2")
class ListsWithoutTheSlash(BucketTrainer):
    """The prefix `run` matches `run-old/` too."""

    def rotate(self):
        super().rotate()
        for each in client().list_objects_v2(Bucket=self.bucket, Prefix=self.prefix[:-1])["Contents"]:
            if f"/step-{self.done - 2 * self.plan.keep}/" in each["Key"]:
                client().delete_object(Bucket=self.bucket, Key=each["Key"])
