"""What obstore lacks on S3, from botocore: profiles, and the listing of unfinished uploads.

botocore is slow to start, so a job whose keys and endpoint are in variables loads it only for the uploads.
"""

import errno
import functools
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from trainref.storage.errors import without_keys
from trainref.storage.library import required

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?(/[\w./%~-]*)?", re.ASCII)
_TRIES = 5


class S3Account:
    def __init__(self) -> None:
        self._endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)
        # obstore panics on these.
        if self._endpoint and not _ENDPOINT.fullmatch(self._endpoint):
            raise ValueError(
                "the S3 endpoint must look like https://HOST or http://HOST:PORT, and hold no keys"
            )
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"):
            if re.search(r"[^!-~]", os.environ.get(name, "")):
                raise ValueError(f"{name} has a space, a line break or a character that is not ASCII")

    def arguments(self) -> dict[str, Any]:
        """Return those for obstore's `S3Store`."""
        has_keys = os.environ.get("AWS_ACCESS_KEY_ID") and os.environ.get("AWS_SECRET_ACCESS_KEY")
        is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
        if self._endpoint and (has_keys or is_anonymous):
            return {"config": _at(self._endpoint)}
        found = self._client.meta
        arguments: dict[str, Any] = {"config": _at(found.endpoint_url) | {"region": found.region_name}}
        if has_keys or is_anonymous:
            return arguments
        if self._session.get_credentials() is None:
            raise PermissionError(
                errno.EACCES,
                "No keys were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or a profile",
            )
        return arguments | {"credential_provider": self._keys}

    def abort_uploads(self, bucket: str, prefix: str, is_own: Callable[[str], object], idle: float) -> None:
        """Abort the uploads of keys that are our own, if no part has come for `idle` seconds."""
        for attempt in range(_TRIES):
            time.sleep(0.2 * attempt)
            try:
                return self._abort_uploads(bucket, prefix, is_own, idle)
            except ImportError:
                raise
            except Exception as error:
                reply = getattr(error, "response", None) or {}
                problem = without_keys(reply.get("Error", {}).get("Code") or type(error).__name__)
                if reply.get("ResponseMetadata", {}).get("HTTPStatusCode") in (401, 403, 501):
                    break
        raise OSError(errno.EIO, problem)

    def _abort_uploads(self, bucket: str, prefix: str, is_own: Callable[[str], object], idle: float) -> None:
        pages = self._client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=prefix)
        for upload in [each for page in pages for each in page.get("Uploads", ())]:
            named = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
            with suppress(self._client.exceptions.NoSuchUpload):
                if is_own(upload["Key"]) and (
                    not idle or self._idle_seconds(named, upload.get("Initiated")) > idle
                ):
                    self._client.abort_multipart_upload(**named)

    def _idle_seconds(self, named: dict[str, str], begun: datetime | None) -> float:
        """By the store's clock."""
        pages = list(self._client.get_paginator("list_parts").paginate(**named))
        now = parsedate_to_datetime(pages[0]["ResponseMetadata"]["HTTPHeaders"]["date"][:29])
        times = [part["LastModified"] for page in pages for part in page.get("Parts", ())]
        return float((now - max(times, default=begun or now)).total_seconds())

    def _keys(self) -> dict[str, Any]:
        keys = self._session.get_credentials().get_frozen_credentials()
        # botocore renews keys at least 10 minutes before they expire.
        expiry = datetime.now(UTC) + timedelta(minutes=9)
        names = "access_key_id", "secret_access_key", "token", "expires_at"
        return dict(zip(names, (keys.access_key, keys.secret_key, keys.token, expiry), strict=True))

    @functools.cached_property
    def _session(self) -> Any:
        return required("botocore.session").Session()

    @functools.cached_property
    def _client(self) -> Any:
        # Its own retries would draw from `random`, whose stream belongs to the training.
        config = required("botocore.config").Config(
            connect_timeout=5, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 1}
        )
        region = os.environ.get("AWS_REGION") or self._session.get_config_variable("region") or "us-east-1"
        return self._session.create_client("s3", region, endpoint_url=self._endpoint, config=config)


def _at(endpoint: str) -> dict[str, str]:
    return {"aws_endpoint_url_s3": endpoint.rstrip("/")}
