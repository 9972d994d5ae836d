"""What the server's bucket holds, and how to make it match the mirror."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import file_digest
from pathlib import Path

import xxhash

from trainconform.faults.blocks import read_range
from trainconform.faults.state import is_under
from trainconform.stores.messages import Headers, Message, tags
from trainconform.stores.mirror import Mirror, Upload
from trainconform.stores.upstream import Upstream

_CHECKSUM = "x-amz-checksum-"
_STORED_HEADERS = (
    *("content-type", "content-encoding", "content-disposition", "content-language", "cache-control"),
    *("expires", "x-amz-meta-", "x-amz-tagging", f"{_CHECKSUM}crc", f"{_CHECKSUM}sha"),
)


@dataclass(frozen=True)
class Object:
    """All of an object but its bytes."""

    digest: str
    size: int
    headers: Headers
    parts: tuple[int, ...] = ()
    """The sizes of the parts in which it was uploaded. Its ETag depends on them."""

    @property
    def metadata(self) -> Headers:
        return {name: value for name, value in self.headers.items() if name.startswith("x-amz-meta-")}


class Bucket:
    def __init__(self, upstream: Upstream, mirror: Mirror) -> None:
        self.upstream, self.mirror = upstream, mirror
        self.objects: dict[str, Object] = {}
        self.uploads: dict[str, Upload] = {}
        """By id."""
        self._earlier: dict[Hashable, Object] = {}
        self._folders: set[str] = set()

    def make_way(self, key: str) -> None:
        """Call it before a write. SeaweedFS keeps a folder after its last key, and refuses that name."""
        for folder in sorted((each for each in self._folders if is_under(each, key)), reverse=True):
            self.upstream.send(Message("DELETE", f"{folder}/"))
            self._folders.remove(folder)
        self._folders.update(key[:at] for at, character in enumerate(key) if character == "/")

    def move_to(self, folder: Path) -> None:
        for key in sorted(self.objects, reverse=True):
            self._delete(key)
        for upload_id in list(self.uploads):
            self._abort(upload_id)
        self.mirror, self._earlier = Mirror(folder), {}

    def remember(self, key: str, headers: Headers, parts: tuple[int, ...] = ()) -> Object:
        """Note the object that has just been mirrored, since a file has no place for its metadata."""
        kept = {name: value for name, value in headers.items() if name.startswith(_STORED_HEADERS)}
        digest, size, mtime_ns = self._measure(key)
        self.objects[key] = stored = Object(digest, size, kept, parts)
        self._earlier |= dict.fromkeys([(digest, mtime_ns), (digest, key), key], stored)
        return stored

    def sync(self, within: str) -> None:
        """Send the differences between that subfolder and the bucket."""
        files, uploads = self.mirror.contents(within)
        for key in sorted(self.objects.keys() - files.keys(), reverse=True):
            if is_under(key, within):
                self._delete(key)
        for key in sorted(files, key=lambda key: files[key].st_mtime_ns):
            if (wanted := self._object_at(key)) != self.objects.get(key):
                self._put(key, wanted)
        for upload_id, upload in list(self.uploads.items()):
            if upload in uploads:
                uploads.remove(upload)
            elif is_under(upload.key, within):
                self._abort(upload_id)
        for upload in uploads:
            self.uploads[upload_id := self._start_upload(upload.key, {})] = upload
            for number, size in upload.parts.items():
                self._send_part(upload.key, upload_id, number, bytes(size))

    def differences(self, within: str) -> list[str]:
        """The keys on which a listing by the server and the mirror disagree."""
        files = self.mirror.contents(within)[0]
        ours = {(key, 0 if key.endswith("/") else status.st_size) for key, status in files.items()}
        listed = self.upstream.objects("" if within == "." else f"{within}/")
        return sorted({key for key, _ in ours ^ {(each.key, each.size) for each in listed}})

    def _measure(self, key: str) -> tuple[str, int, int]:
        status = (path := self.mirror.folder / key).stat()
        if key.endswith("/"):
            return "", 0, 0
        with path.open("rb") as file:
            digest = file_digest(file, xxhash.xxh3_128).hexdigest()
        return digest, status.st_size, status.st_mtime_ns

    def _object_at(self, key: str) -> Object:
        digest, size, mtime_ns = self._measure(key)
        for sign in ((digest, mtime_ns), (digest, key)):
            with suppress(KeyError):
                return self._earlier[sign]
        # A damaged object keeps the job's metadata. The store would not have taken it with the old checksum.
        earlier = self._earlier.get(key, Object(digest, size, {}))
        return replace(
            earlier, digest=digest, size=size, headers=_without_checksums(earlier.headers), parts=()
        )

    def _put(self, key: str, wanted: Object) -> None:
        path = self.mirror.folder / key
        self.make_way(key)
        if not wanted.parts:
            self.upstream.require(Message("PUT", key, {}, wanted.headers, path if wanted.size else b""))
        else:
            upload_id, offset, parts = self._start_upload(key, _without_checksums(wanted.headers)), 0, ""
            for number, size in enumerate(wanted.parts, 1):
                etag = self._send_part(key, upload_id, number, read_range(path, offset, size))
                offset, parts = offset + size, parts + f"<Part>{tags(PartNumber=number, ETag=etag)}</Part>"
            body = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
            self.upstream.require(Message("POST", key, {"uploadId": upload_id}, body=body))
        self.objects[key] = wanted

    def _start_upload(self, key: str, headers: Headers) -> str:
        reply = self.upstream.require(Message("POST", key, {"uploads": ""}, headers))
        return reply.xml.findtext("UploadId", "")

    def _send_part(self, key: str, upload_id: str, number: int, data: bytes) -> str:
        query = {"partNumber": str(number), "uploadId": upload_id}
        return self.upstream.require(Message("PUT", key, query, body=data)).headers["etag"]

    def _delete(self, key: str) -> None:
        self.upstream.require(Message("DELETE", key))
        del self.objects[key]

    def _abort(self, upload_id: str) -> None:
        self.upstream.require(Message("DELETE", self.uploads.pop(upload_id).key, {"uploadId": upload_id}))


def _without_checksums(headers: Headers) -> Headers:
    return {name: value for name, value in headers.items() if not name.startswith(_CHECKSUM)}
