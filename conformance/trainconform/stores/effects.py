"""Passes a request to the server, and applies what it changed to the mirror and the history."""

import re
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path

from trainconform.stores.bucket import Bucket
from trainconform.stores.faults import Request
from trainconform.stores.listings import page_of
from trainconform.stores.messages import BUCKET, Headers, Message, Reply, tags
from trainconform.stores.recorder import StoreRecorder

_NO_SUCH_KEY = (404, "NoSuchKey", "The specified key does not exist.")


@dataclass
class Exchange:
    """One request. Only a key that is in the mirror, or can be, reaches the server.

    SeaweedFS keeps a tree of folders, so it would take `a//b` for `a/b`, and a prefix for an object.
    """

    bucket: Bucket
    recorder: StoreRecorder | None
    message: Message
    request: Request
    page_size: int | None

    def answer(self) -> Reply:
        message, api = self.message, self.message.api
        if message.bucket != BUCKET and (message.bucket or not message.only_reads):
            if api == "CreateBucket":
                return Reply.error(403, "AccessDenied", f"This test store has only the bucket {BUCKET}.")
            return Reply.error(404, "NoSuchBucket", f"This test store has only the bucket {BUCKET}.")
        if api == "CreateBucket":
            return Reply(200)  # as S3 answers the owner in us-east-1
        if self.request.lists:
            return self._list()
        if message.only_reads:
            return self._read()
        if api == "DeleteObject":
            return self._delete(message.key, message.headers)
        if api == "DeleteObjects":
            return self._delete_many()
        if not self.request.changes or "x-amz-write-offset-bytes" in message.headers:
            return self._refuse("it is not a request that the proxy knows")
        if why := self._why_not_mirrored():
            return self._refuse(why)
        return self._write()

    def record(self, changed: list[str], error: str = "", key: str = "") -> None:
        if self.recorder:
            key = key or self.message.key or self.message.xml.findtext("Object/Key", "")
            self.recorder.add(self.request, key, changed, error)

    def _refuse(self, why: str) -> Reply:
        problem = f"`{self.request}` cannot be recorded: {why}"
        if self.recorder:
            self.recorder.history.blind_spots.append(problem)
        return Reply.error(400, "InvalidRequest", f"trainconform: {problem}")

    def _why_not_mirrored(self) -> str:
        message = self.message
        upload = self.bucket.uploads.get(message.query.get("uploadId", ""))
        if upload and upload.is_restored and message.api == "CompleteMultipartUpload":
            return "the parts of an earlier run's upload are not kept"
        if message.key.endswith("/") and (message.query or self._size_sent()):
            return "a key that ends in / has content"
        return self.bucket.mirror.why_not(message.key)

    def _list(self) -> Reply:
        prefix = self.message.query.get("prefix", "")
        is_used = any(key.startswith(prefix) for key in self.bucket.objects)
        objects = self.bucket.upstream.objects(prefix) if is_used else ()
        reply = page_of(self.message, objects, self.bucket.mirror.modified, self.page_size)
        self.request.truncated = reply.xml.findtext("IsTruncated") == "true"
        return reply

    def _read(self) -> Reply:
        message, bucket = self.message, self.bucket
        is_upload = message.query.get("uploadId") in bucket.uploads
        if message.key and message.key not in bucket.objects and not is_upload:
            return self._no_upload() if "uploadId" in message.query else Reply.error(*_NO_SUCH_KEY)
        reply = bucket.upstream.send(message)
        if message.key and "last-modified" in reply.headers:
            reply.headers["last-modified"] = formatdate(bucket.mirror.modified(message.key), usegmt=True)
        if (self.recorder and message.api == "GetObject" and reply.status < 400) or (
            self.recorder and message.api == "HeadObject" and self._is_only_metadata()
        ):
            self.recorder.add_read(self.request, message.key)
        return reply

    def _is_only_metadata(self) -> bool:
        """A HEAD reads all of a pointer that keeps its value in user metadata."""
        stored = self.bucket.objects[self.message.key]
        return not stored.size and any(name.startswith("x-amz-meta-") for name in stored.headers)

    def _delete(self, key: str, headers: Headers) -> Reply:
        if key not in self.bucket.objects:
            self.record([], "404 NoSuchKey", key)
            return Reply.error(*_NO_SUCH_KEY) if "if-match" in headers else Reply(204)
        reply, changed = self.bucket.upstream.send(Message("DELETE", key, headers=headers)), []
        if not reply.problem:
            del self.bucket.objects[key]
            changed = self.bucket.mirror.delete(key)
        self.record(changed, reply.problem, key)
        return reply

    def _delete_many(self) -> Reply:
        """One key at a time, since S3 does not make it atomic."""
        asked, content = self.message.xml, ""
        if not all(keys := [each.findtext("Key", "") for each in asked.iterfind("Object")]) or not keys:
            return Reply.error(400, "MalformedXML", "The request names no key.")
        for key, each in zip(keys, asked.iterfind("Object"), strict=True):
            reply = self._delete(key, {"if-match": etag} if (etag := each.findtext("ETag")) else {})
            if reply.problem:
                code, text = reply.xml.findtext("Code"), reply.xml.findtext("Message")
                content += f"<Error>{tags(Key=key, Code=code, Message=text)}</Error>"
            elif asked.findtext("Quiet") != "true":
                content += f"<Deleted>{tags(Key=key)}</Deleted>"
        return Reply.of_xml("DeleteResult", content)

    def _write(self) -> Reply:
        message, bucket = self.message, self.bucket
        is_copy = "x-amz-copy-source" in message.headers
        upload = bucket.uploads.get(message.query.get("uploadId", ""))
        if is_copy and (message.source[0] != BUCKET or message.source[1] not in bucket.objects):
            reply = Reply.error(*_NO_SUCH_KEY)
        elif "uploadId" in message.query and not (upload and upload.key == message.key):
            reply = self._no_upload()
        else:
            bucket.make_way(message.key)
            reply = bucket.upstream.send(message)
        if is_copy and self.recorder and not reply.problem:
            self.recorder.add_read(self.request, message.source[1])
        self.record([] if reply.problem else self._apply(reply), reply.problem)
        return reply

    def _no_upload(self) -> Reply:
        return Reply.error(404, "NoSuchUpload", "The specified multipart upload does not exist.")

    def _apply(self, reply: Reply) -> list[str]:
        message, bucket, mirror = self.message, self.bucket, self.bucket.mirror
        if message.api == "CreateMultipartUpload":
            bucket.uploads[reply.xml.findtext("UploadId", "")], changed = mirror.open_upload(message.key)
            return changed
        if "uploadId" not in message.query:
            return self._mirror_object()
        if "partNumber" in message.query:
            number = int(message.query["partNumber"])
            return mirror.add_part(bucket.uploads[message.query["uploadId"]], number, self._size_sent())
        upload = bucket.uploads.pop(message.query["uploadId"])
        if message.api == "AbortMultipartUpload":
            return mirror.close_upload(upload)
        numbers = (int(each.findtext("PartNumber", "")) for each in message.xml.iterfind("Part"))
        return self._mirror_object(tuple(upload.parts[each] for each in numbers)) + mirror.close_upload(
            upload
        )

    def _size_sent(self) -> int:
        message = self.message
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", message.headers.get("x-amz-copy-source-range", "")):
            return int(span[2]) - int(span[1]) + 1
        source = self.bucket.objects.get(message.source[1])
        return source.size if source else self._spool.stat().st_size

    def _mirror_object(self, parts: tuple[int, ...] = ()) -> list[str]:
        key, headers = self.message.key, self.message.headers
        if self.message.api != "PutObject":
            made = self.bucket.upstream.require(Message("GET", key))
            with self._spool.open("wb") as file:
                file.writelines(made.chunks())
            headers = made.headers
        changed = self.bucket.mirror.put(key, self._spool)
        old = self.bucket.objects.get(key)
        new = self.bucket.remember(key, headers, parts)
        if self.recorder and old and old.digest == new.digest and old.metadata != new.metadata:
            # States are compared by their bytes, so a restart from the old one would stand for the new.
            self.recorder.history.blind_spots.append(f"`{self.request}` changes only the object's metadata")
        return changed

    @property
    def _spool(self) -> Path:
        assert isinstance(self.message.body, Path)
        return self.message.body
