"""The proxy's connection to its own server, the only address to which it sends anything."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote, unquote_plus, urlencode

from trainconform.faults.blocks import BLOCK_BYTES
from trainconform.stores.environment import ACCESS_KEY, REGION, SECRET_KEY
from trainconform.stores.messages import Message, Reply
from trainconform.stores.servers import LOOPBACK

_NOT_RETURNED = {"connection", "keep-alive", "transfer-encoding", "date", "server"}


class ServerError(Exception):
    """The server has failed a request of our own."""


@dataclass(frozen=True)
class Listed:
    key: str
    size: int
    etag: str


class Upstream:
    def __init__(self, port: int) -> None:
        from botocore.auth import S3SigV4Auth
        from botocore.credentials import Credentials

        self._port = port
        self._signer = S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", REGION)

    def send(self, message: Message) -> Reply:
        from botocore.awsrequest import AWSRequest

        path = quote("/" + "/".join(filter(None, [message.bucket, message.key])))
        query = urlencode(message.query, quote_via=quote)
        target, body = path + (f"?{query}" if query else ""), message.body
        with ExitStack() as stack:
            data = stack.enter_context(body.open("rb")) if isinstance(body, Path) else body
            signed = {name: value for name, value in message.headers.items() if name.startswith("x-amz-")}
            request = AWSRequest(message.method, f"http://{LOOPBACK}:{self._port}{target}", signed, data)
            self._signer.add_auth(request)
            size = body.stat().st_size if isinstance(body, Path) else len(body)
            headers = message.headers | {name.lower(): value for name, value in request.headers.items()}
            connection = HTTPConnection(LOOPBACK, self._port, blocksize=BLOCK_BYTES)
            connection.request(
                message.method, target, data, headers | {"content-length": str(size), "connection": "close"}
            )
        response = connection.getresponse()
        kept = {
            name.lower(): value for name, value in response.getheaders() if name.lower() not in _NOT_RETURNED
        }
        if message.api == "GetObject" and response.status < 300 and response.length is not None:
            return Reply(response.status, kept, stream=response)
        with response:
            return Reply(response.status, kept, response.read())

    def require(self, message: Message) -> Reply:
        reply = self.send(message)
        if reply.problem:
            raise ServerError(f"the server answers {message.api} {message.key} with {reply.problem}")
        return reply

    def objects(self, prefix: str = "") -> Iterator[Listed]:
        query = {"list-type": "2", "prefix": prefix, "encoding-type": "url"}
        while True:
            page = self.require(Message("GET", query=query)).xml
            decode = unquote_plus if page.findtext("EncodingType") == "url" else str
            for each in page.iterfind("Contents"):
                key = decode(each.findtext("Key", ""))
                if key.startswith(prefix):
                    yield Listed(key, int(each.findtext("Size", "0")), each.findtext("ETag", ""))
            if page.findtext("IsTruncated") != "true":
                return
            query = query | {"continuation-token": page.findtext("NextContinuationToken", "")}

    def uploads(self) -> dict[str, str]:
        """The key of each open upload, by its id."""
        page = self.require(Message("GET", query={"uploads": ""})).xml
        return {each.findtext("UploadId", ""): each.findtext("Key", "") for each in page.iterfind("Upload")}
