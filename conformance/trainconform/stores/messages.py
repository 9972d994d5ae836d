"""S3's requests and replies, as they are on the wire."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from http.client import HTTPResponse, parse_headers
from io import BufferedIOBase
from pathlib import Path
from typing import IO
from urllib.parse import parse_qsl, unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from trainconform.faults.blocks import BLOCK_BYTES

BUCKET = "trainconform"
Headers = dict[str, str]
"""The names are in lower case."""

# The proxy frames and signs each request anew.
_NOT_FORWARDED = {
    *("host", "connection", "keep-alive", "expect", "te", "trailer", "transfer-encoding", "content-length"),
    *("authorization", "date", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256"),
    *("x-amz-trailer", "x-amz-trailer-signature", "x-amz-decoded-content-length", "accept-encoding"),
}
_NOT_ARGUMENTS = ("x-id", "x-amz-", "awsaccesskeyid", "signature", "expires")
_READ_OPTIONS = ("response-", "partNumber", "versionId")
_LIST_OPTIONS = {"prefix", "delimiter", "marker", "max-keys", "encoding-type"}
_ON_AN_OBJECT = {
    ("PUT",): "PutObject",
    ("PUT", "partNumber", "uploadId"): "UploadPart",
    ("POST", "uploads"): "CreateMultipartUpload",
    ("POST", "uploadId"): "CompleteMultipartUpload",
    ("DELETE",): "DeleteObject",
    ("DELETE", "uploadId"): "AbortMultipartUpload",
}
_ON_A_BUCKET = {("HEAD",): "HeadBucket", ("PUT",): "CreateBucket", ("POST", "delete"): "DeleteObjects"}
_COPIES = {"PutObject": "CopyObject", "UploadPart": "UploadPartCopy"}


@dataclass
class Message:
    """A request."""

    method: str
    key: str = ""
    query: dict[str, str] = field(default_factory=dict)
    headers: Headers = field(default_factory=dict)
    body: Path | bytes = b""
    bucket: str = BUCKET

    @cached_property
    def api(self) -> str:
        """Its name in S3's API reference, or the method and the arguments if we do not know that."""
        shape = (self.method, *sorted(self.query))
        if name := (_ON_AN_OBJECT if self.key else _ON_A_BUCKET).get(shape):
            return _COPIES.get(name, name) if "x-amz-copy-source" in self.headers else name
        if self.key and self.only_reads and all(name.startswith(_READ_OPTIONS) for name in self.query):
            return f"{self.method.title()}Object"
        if self.method == "GET" and self.bucket and not self.key:
            if "list-type" in self.query or self.query.keys() <= _LIST_OPTIONS:
                return "ListObjectsV2" if "list-type" in self.query else "ListObjects"
            if "uploads" in self.query:
                return "ListMultipartUploads"
        return " ?".join(shape)

    @property
    def only_reads(self) -> bool:
        return self.method in ("GET", "HEAD")

    @property
    def source(self) -> tuple[str, str]:
        """The bucket and the key that a copy reads."""
        path = self.headers.get("x-amz-copy-source", "").partition("?")[0]
        bucket, _, key = unquote(path).removeprefix("/").partition("/")
        return bucket, key

    @cached_property
    def xml(self) -> ElementTree.Element:
        return parse_xml(self.body.read_bytes() if isinstance(self.body, Path) else self.body)


@dataclass
class Reply:
    status: int
    headers: Headers = field(default_factory=dict)
    body: bytes = b""
    stream: HTTPResponse | None = None
    """The body instead, if it is an object's."""

    @classmethod
    def error(cls, status: int, code: str, message: str) -> "Reply":
        return cls.of_xml("Error", tags(Code=code, Message=message), status)

    @classmethod
    def of_xml(cls, root: str, content: str, status: int = 200) -> "Reply":
        space = ' xmlns="http://s3.amazonaws.com/doc/2006-03-01/"' if status == 200 else ""
        text = f'<?xml version="1.0" encoding="UTF-8"?>\n<{root}{space}>{content}</{root}>'
        return cls(status, {"content-type": "application/xml"}, text.encode())

    @cached_property
    def xml(self) -> ElementTree.Element:
        return parse_xml(self.body)

    @property
    def problem(self) -> str:
        """Such as "412 PreconditionFailed", or "". A copy and a completion can fail with the status 200."""
        if self.status < 300 and self.xml.tag != "Error":
            return ""
        return f"{self.status} {self.xml.findtext('Code', '')}".strip()

    def chunks(self) -> Iterator[bytes]:
        yield self.body
        if self.stream:
            with self.stream:
                while data := self.stream.read(BLOCK_BYTES):
                    yield data


def tags(**values: object) -> str:
    """XML elements, but none for a value of None."""
    texts = {name: escape(str(value), {"\r": "&#13;"}) for name, value in values.items() if value is not None}
    return "".join(f"<{name}>{text}</{name}>" for name, text in texts.items())


def parse_xml(text: bytes) -> ElementTree.Element:
    """Without namespaces. What is not XML gives an empty element."""
    try:
        root = ElementTree.fromstring(text.strip())
    except ElementTree.ParseError:
        return ElementTree.Element("none")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def read_message(method: str, target: str, headers: Headers, stream: BufferedIOBase, spool: Path) -> Message:
    """The decoded body goes to `spool`. One that is malformed or cut short is a `ValueError`."""
    trailers: Headers = {}
    with spool.open("wb") as file:
        if "chunked" in headers.get("transfer-encoding", ""):
            trailers = _copy_chunks(stream, file)
        else:
            _copy(stream, file, int(headers.get("content-length", 0)))
    encodings = [each.strip() for each in headers.get("content-encoding", "").split(",")]
    if "aws-chunked" in encodings or headers.get("x-amz-content-sha256", "").startswith("STREAMING-"):
        with spool.open("rb") as encoded:
            spool.unlink()
            with spool.open("wb") as file:
                trailers |= _copy_chunks(encoded, file)
        trailers["content-encoding"] = ",".join(each for each in encodings if each != "aws-chunked")
    kept = {name: value for name, value in (headers | trailers).items() if name not in _NOT_FORWARDED}
    if not kept.get("content-encoding"):
        kept.pop("content-encoding", None)
    path, _, query = target.partition("?")
    bucket, _, key = unquote(path, errors="strict").removeprefix("/").partition("/")
    arguments = parse_qsl(query, keep_blank_values=True)
    named = {name: value for name, value in arguments if not name.lower().startswith(_NOT_ARGUMENTS)}
    return Message(method, key, named, kept, spool, bucket)


def _copy(source: BufferedIOBase, target: IO[bytes], size: int) -> None:
    while size > 0:
        if not (data := source.read(min(size, BLOCK_BYTES))):
            raise ValueError("the body is cut short")
        size -= target.write(data)


def _copy_chunks(source: BufferedIOBase, target: IO[bytes]) -> Headers:
    """HTTP's chunks and `aws-chunked` have one format. It returns the trailers, such as a checksum."""
    while size := int(source.readline(1024).partition(b";")[0], 16):
        _copy(source, target, size)
        source.readline(2)
    return {name.lower(): value.strip() for name, value in parse_headers(source).items()}
