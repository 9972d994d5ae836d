"""Tells a URL from a local path. A URL that is refused is not repeated, because it may hold a key."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

SCHEMES = ("s3", "gs", "az")

# pathlib turns "s3://bucket" into "s3:/bucket". "simplecache::s3://" is one of fsspec's chains.
_URL = re.compile(r"(?:\w+::)*([a-z][a-z0-9+.-]*)://|(s3a?|gc?s|az|abfss?|https?):/", re.IGNORECASE)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")


@dataclass(frozen=True, repr=False)
class StorePath:
    """The name of an object, or of a prefix. It is no `os.PathLike`, so `open` and `Path` refuse it."""

    scheme: str
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    def __repr__(self) -> str:
        return f"StorePath({str(self)!r})"

    def __truediv__(self, name: str | os.PathLike[str]) -> StorePath:
        relative = local_path(name, f"a name within {self}")
        if relative.is_absolute() or ".." in relative.parts or re.search(r"[?\x00-\x1f\x7f]", str(relative)):
            raise ValueError(
                f"a name within {self} must be relative, with no '..', '?' or control character. "
                "Keys and options belong in the environment."
            )
        return replace(self, key="/".join(filter(None, [self.key, *relative.parts])))

    @property
    def parent(self) -> StorePath:
        return replace(self, key=self.key.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> StorePath:
        return self.parent / name

    def absolute(self) -> StorePath:
        return self


Location = Path | StorePath
PathArgument = str | os.PathLike[str] | StorePath


def locate(path: PathArgument) -> Location:
    if isinstance(path, StorePath):
        return path
    text = os.fsdecode(path)
    if not (match := _URL.match(text)):
        return Path(text)
    if match[2]:
        raise ValueError(
            f"the path starts with {match[0]!r}, as a URL does after pathlib has dropped a slash. "
            "Pass a URL as a str, or the absolute path of a local folder of that name."
        )
    if (scheme := match[0].lower().removesuffix("://")) not in SCHEMES:
        raise ValueError(f"{scheme}:// URLs are not supported; expected a local path, s3://, gs:// or az://")
    bucket, _, key = text[match.end() :].partition("/")
    if not _BUCKET.fullmatch(bucket):
        raise ValueError(
            f"expected a bucket's name after {scheme}://, with no user, password or port. "
            "Keys and the endpoint belong in the environment."
        )
    return StorePath(scheme, bucket, "") / f"./{key}"


def local_path(path: PathArgument, what: str) -> Path:
    if isinstance(path, StorePath) or _URL.match(os.fsdecode(path)):
        raise ValueError(f"{what} cannot be a URL")
    return Path(path)
