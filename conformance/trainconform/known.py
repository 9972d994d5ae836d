"""Known deviations: violations that are expected, each with its reason. The format: docs/running.md."""

import codecs
import tomllib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from trainconform.errors import UsageError, did_you_mean
from trainconform.harness.excuses import Scope
from trainconform.harness.loading import BackendInfo
from trainconform.inputs import MIB, read_limited
from trainconform.spec import find_clause

FORMAT = 2
SIZE_LIMIT = 1 * MIB
# tomllib needs memory in the square of a dotted key's length.
_MOST_DOTS_IN_A_LINE = 500
_ANY_VERSION = "*"
_REQUIRED = ("clause", "reason", "versions")
_OPTIONAL = ("package", "link", "cure", "disclaimed")
_PATTERNS = ("scenario", "finding")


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
    scenario: tuple[str, ...] = ()
    """Patterns of the scenarios that it was written for. None in format 1, which excuses them all."""
    finding: tuple[str, ...] = ()
    """Patterns of the violation's message, if it is pinned."""

    @property
    def scope(self) -> Scope:
        return Scope(self.scenario or ("*",), self.finding or ("*",))

    def as_reported(self) -> dict[str, Any]:
        fields = {key: value for key, value in asdict(self).items() if key != "clause"}
        return fields | {key: list(fields[key]) for key in _PATTERNS}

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
    data = read_limited(path, SIZE_LIMIT, "the known deviations in")
    try:
        return _parse(_load(_decode(data)))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise UsageError(f"{path}: line {line} is not UTF-8 text; save the file as UTF-8") from None
    except RecursionError:
        raise UsageError(f"{path}: its lists or tables are nested too deeply") from None
    except ValueError as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _decode(data: bytes) -> str:
    # Windows PowerShell writes UTF-16.
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if utf16 else "utf-8-sig")


def _load(text: str) -> dict[str, Any]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > _MOST_DOTS_IN_A_LINE:
            raise UsageError(
                f"line {number} has more than the limit of {_MOST_DOTS_IN_A_LINE} dots; split it"
            )
    return tomllib.loads(text)


def _parse(document: dict[str, Any]) -> list[Deviation]:
    document = _lower_keys(document)
    version = document.get("format", 1)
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
            deviations.append(_parse_entry(_lower_keys(entry), version))
        except UsageError as error:
            raise UsageError(f"deviation {number}: {error}") from None
    return deviations


def _parse_entry(entry: dict[str, Any], version: int) -> Deviation:
    _refuse_unknown_keys(entry, _REQUIRED + _PATTERNS + _OPTIONAL)
    if version == 1 and (later := [key for key in _PATTERNS if key in entry]):
        raise UsageError(
            f"`{later[0]}` needs `format = 2` at the top of the file. "
            'Each entry must then have a `scenario`, if only "*"'
        )
    if version > 1 and "scenario" not in entry:
        raise UsageError(
            '`scenario` is missing. Copy it from the violation; `*` stands for any text, and "*" for all'
        )
    scenario, finding = (_patterns(key, entry.pop(key)) if key in entry else () for key in _PATTERNS)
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
    return Deviation(**text, disclaimed=disclaimed, scenario=scenario, finding=finding)


def _patterns(key: str, value: Any) -> tuple[str, ...]:
    texts = value if isinstance(value, list) else [value]
    if not (texts and all(isinstance(text, str) and text.strip() for text in texts)):
        raise UsageError(f"`{key}` must be a text in quotes, or a list of them; found {value!r}")
    return tuple(" ".join(text.split()) for text in texts)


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
