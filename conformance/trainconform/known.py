"""Known deviations: violations that are expected, each with its reason. The format: docs/running.md."""

import platform
import re
import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from trainconform.clauses import STORE_CLAUSES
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
_PATTERN_KEYS = ("scenario", "finding")
_LIST_KEYS = (*_PATTERN_KEYS, "storage")

Text = Annotated[str, msgspec.Meta(min_length=1)]
Patterns = Annotated[tuple[Text, ...], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Deviation:
    clause: Text
    reason: Text
    versions: Text
    package: str = ""
    """The package that `versions` speaks of, if not the backend itself."""
    link: str = ""
    cure: str = ""
    """A documented option of the framework that changes the verdict."""
    disclaimed: bool | None = None
    """Whether the framework's docs say that it behaves so. None if nobody has looked."""
    scenario: Patterns = ()
    """Patterns of the scenarios that it was written for. Empty in format 1, which excuses them all."""
    finding: Patterns = ()
    """Patterns of the violation's message, if it is pinned."""
    python: Text = _ANY_VERSION
    """The Python versions on which it happens."""
    storage: Annotated[tuple[Literal["disk", "s3"], ...], msgspec.Meta(min_length=1)] = ("disk",)
    """Where the checkpoints are when it happens. "s3" is any `--store`, since each speaks S3."""

    def is_for_storage_of(self, backend: BackendInfo) -> bool:
        return ("s3" if backend.store else "disk") in self.storage

    @property
    def is_for_this_python(self) -> bool:
        this = platform.python_version().rstrip("+")
        return self.python == _ANY_VERSION or SpecifierSet(self.python).contains(this, prereleases=True)

    @property
    def scope(self) -> Scope:
        return Scope(self.scenario or ("*",), self.finding or ("*",))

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


class _Document(msgspec.Struct):
    format: Annotated[int, msgspec.Meta(ge=1)] = 1
    deviation: list[dict[str, Any]] | dict[str, Any] = []


def read_deviations(path: Path) -> list[Deviation]:
    data = read_limited(path, SIZE_LIMIT, "the known deviations in")
    try:
        return _parse(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path}: it is not UTF-8 text; save it as UTF-8 ({error})") from None
    except RecursionError:
        raise UsageError(f"{path}: its lists or tables are nested too deeply") from None
    except (UsageError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: {error}") from None
    except ValueError as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None


def _parse(text: str) -> list[Deviation]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.count(".") > _MOST_DOTS_IN_A_LINE:
            raise UsageError(f"line {number} has more than the limit of {_MOST_DOTS_IN_A_LINE} dots")
    document = _normalized(tomllib.loads(text))
    file = msgspec.convert(document, _Document)
    if file.format > FORMAT:
        raise UsageError(
            f"its format is {file.format}, and this trainconform reads up to {FORMAT}; upgrade it"
        )
    _refuse_unknown_keys(document, ["format", "deviation"])
    if isinstance(file.deviation, dict):
        raise UsageError("each entry must begin with [[deviation]], in double brackets")
    deviations = []
    for number, entry in enumerate(file.deviation, 1):
        try:
            deviations.append(_parse_entry(entry, file.format))
        except (UsageError, msgspec.ValidationError) as error:
            raise UsageError(f"deviation {number}: {error}") from None
    return deviations


def _parse_entry(entry: dict[str, Any], version: int) -> Deviation:
    _refuse_unknown_keys(entry, [field.name for field in fields(Deviation)])
    if version == 1 and (later := [key for key in _PATTERN_KEYS if key in entry]):
        raise UsageError(
            f"`{later[0]}` needs `format = 2` at the top of the file. "
            'Each entry must then have a `scenario`, if only "*"'
        )
    if version > 1 and "scenario" not in entry:
        raise UsageError('`scenario` is missing. Copy it from the violation, or write "*" for all scenarios')
    lists = {key: [entry[key]] for key in _LIST_KEYS if isinstance(entry.get(key), str)}
    found = msgspec.convert(entry | lists, Deviation)
    # As in `python = "3.14"`, which means each 3.14.x.
    python = f"{found.python}.*" if re.fullmatch(r"\d+\.\d+", found.python) else found.python
    clause = find_clause(found.clause).id
    if clause in STORE_CLAUSES and "storage" not in entry:
        found = replace(found, storage=("s3",))
    return replace(
        found,
        clause=clause,
        versions=_version_range("versions", found.versions),
        python=_version_range("python", python),
    )


def _version_range(key: str, text: str) -> str:
    versions = f"=={text}" if text[0].isdigit() else text
    try:
        if versions != _ANY_VERSION:
            SpecifierSet(versions)
    except InvalidSpecifier:
        raise UsageError(f'`{key}` must be a range such as ">=2.1,<3", or "*"; found {text!r}') from None
    return versions


def _normalized(value: Any) -> Any:
    """The same, with keys in lower case and each string on one line."""
    if isinstance(value, dict):
        if len({key.lower() for key in value}) < len(value):
            raise UsageError(f"a key appears twice, in different letter case, among {', '.join(value)}")
        return {key.lower(): _normalized(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_normalized(each) for each in value]
    return " ".join(value.split()) if isinstance(value, str) else value


def _refuse_unknown_keys(table: dict[str, Any], keys: list[str]) -> None:
    for key in table:
        if key not in keys:
            raise UsageError(f"unknown key {key!r}; the keys are {', '.join(keys)}.{did_you_mean(key, keys)}")
