"""Known deviations: violations that are expected, each with its reason. The format: docs/running.md."""

import codecs
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from trainconform.clauses import find_clause
from trainconform.errors import UsageError, did_you_mean
from trainconform.harness.loading import BackendInfo

FORMAT = 1
_ANY_VERSION = "*"
_REQUIRED = ("clause", "reason", "versions")
_OPTIONAL = ("package", "link", "cure", "disclaimed")


@dataclass(frozen=True)
class Deviation:
    clause: str
    reason: str
    versions: str
    package: str = ""
    """The package that `versions` speaks of, if not the backend itself."""
    link: str = ""
    cure: str = ""
    """A documented option of the framework that changes the verdict."""
    disclaimed: bool | None = None
    """Whether the framework's docs say that it behaves so. None if nobody has looked."""

    def applies_to(self, backend: BackendInfo) -> bool:
        if self.versions == _ANY_VERSION:
            return True
        packages = {canonicalize_name(name): version for name, version in backend.packages.items()}
        version = packages.get(canonicalize_name(self.package)) if self.package else backend.version
        if version is None:
            return False
        try:
            return SpecifierSet(self.versions).contains(Version(version), prereleases=True)
        except InvalidVersion:
            raise UsageError(
                f"the known deviation for {self.clause} has a version range, but {version!r} is no version "
                f'that can be compared; write versions = "{_ANY_VERSION}"'
            ) from None


def read_deviations(path: Path) -> list[Deviation]:
    try:
        return _parse(tomllib.loads(_decode(path.read_bytes())))
    except OSError as error:
        raise UsageError(f"cannot read the known deviations in {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _decode(data: bytes) -> str:
    # Windows PowerShell writes UTF-16.
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if utf16 else "utf-8-sig")


def _parse(document: dict[str, Any]) -> list[Deviation]:
    document = _lower_keys(document)
    version = document.get("format", FORMAT)
    if type(version) is not int or version < 1:
        raise UsageError(f"`format` must be a whole number from 1; found {version!r}")
    if version > FORMAT:
        raise UsageError(f"its format is {version}, and this trainconform reads up to {FORMAT}; upgrade it")
    _refuse_unknown_keys(document, ("format", "deviation"))
    entries = document.get("deviation", [])
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise UsageError("each entry must begin with [[deviation]], in double brackets")
    deviations = []
    for number, entry in enumerate(entries, 1):
        try:
            deviations.append(_parse_entry(_lower_keys(entry)))
        except UsageError as error:
            raise UsageError(f"deviation {number}: {error}") from None
    return deviations


def _parse_entry(entry: dict[str, Any]) -> Deviation:
    _refuse_unknown_keys(entry, _REQUIRED + _OPTIONAL)
    disclaimed = entry.pop("disclaimed", None)
    if not isinstance(disclaimed, bool | None):
        raise UsageError(f"`disclaimed` must be true or false, with no quotes; found {disclaimed!r}")
    for key, value in entry.items():
        if not isinstance(value, str):
            raise UsageError(f"`{key}` must be a string in quotes; found {value!r}")
    text = {key: " ".join(value.split()) for key, value in entry.items()}
    for key in _REQUIRED:
        if not text.get(key):
            raise UsageError(f"`{key}` is missing or empty; each deviation has {', '.join(_REQUIRED)}")
    text["clause"] = find_clause(text["clause"]).id
    text["versions"] = _version_range(text["versions"])
    return Deviation(**text, disclaimed=disclaimed)


def _version_range(text: str) -> str:
    versions = f"=={text}" if text[0].isdigit() else text
    try:
        if versions != _ANY_VERSION:
            SpecifierSet(versions)
    except InvalidSpecifier:
        raise UsageError(f'`versions` must be a range such as ">=2.1,<3", or "*"; found {text!r}') from None
    return versions


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise UsageError(f"a key stands twice, in different letter case, among {', '.join(table)}")
    return lowered


def _refuse_unknown_keys(table: dict[str, Any], keys: tuple[str, ...]) -> None:
    for key in table:
        if key not in keys:
            raise UsageError(f"unknown key {key!r}; the keys are {', '.join(keys)}.{did_you_mean(key, keys)}")
