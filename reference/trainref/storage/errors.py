"""Turns a client's error into an `OSError` that has no key in it.

A store's reply may quote the request, with its key id and token. So only the reply's status and code are
kept, and the client's own error is never chained.
"""

import errno
import os
import re

_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS).*")
_CODES = {
    "FileNotFoundError": errno.ENOENT,
    "AlreadyExistsError": errno.ESTALE,
    "PreconditionError": errno.ESTALE,
    "PermissionDeniedError": errno.EACCES,
    "UnauthenticatedError": errno.EACCES,
}


def translated(error: Exception, url: str, endpoint: str | None) -> OSError:
    """ENOENT is a missing object and nothing else. ESTALE is a failed condition, and ERANGE a bad range."""
    text = str(error).partition("\n\nDebug source:")[0]
    status = _found(r"status code: (\d{3})", text) or _found(r"status: (\d{3})", str(error))
    code = _found(r"<Code>(\w{1,64})</Code>", text)
    number = _CODES.get(type(error).__name__, errno.EIO)
    if code in ("NoSuchBucket", "ContainerNotFound"):
        number, problem = errno.ENXIO, "The bucket does not exist"
    elif code == "NoSuchUpload":
        number, problem = errno.EIO, "The upload was aborted"
    elif status == "416" or "non-partial response" in text:
        number, problem = errno.ERANGE, "The object has no such range"
    elif number == errno.EACCES or status in ("401", "403"):
        number, problem = errno.EACCES, "The store refused the keys, or they lack a permission"
    elif number == errno.ENOENT:
        problem = "No such object"
    elif number == errno.ESTALE:
        problem = "The object was changed meanwhile"
    elif status:
        problem = "The store failed the request"
    elif "error sending request" in text:
        cause = _found(r'message: "([^"]+)"', str(error)) or _found(r"(TimedOut)", str(error))
        problem = "The store cannot be reached" + (f": {cause}" if cause else "")
    else:
        problem = re.split(r"[\n<]", text)[0][:300]
    details = ", ".join(filter(None, [" ".join(filter(None, [status, code])), endpoint and f"at {endpoint}"]))
    return OSError(number, without_keys(f"{problem} ({details})" if details else problem), url)


def without_keys(text: str) -> str:
    text = re.sub(r"://\S*@", "://", re.sub(r"(://[^\s?]*)\?[^\s)]*", r"\1", text))
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_VARIABLE.fullmatch(name):
            text = text.replace(value, "***")
    return text


def _found(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match and match[1]
