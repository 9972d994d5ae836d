"""Process-wide tuning switches. A bad entry costs one warning and leaves its setting as it was."""

import difflib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainref.storage import local_path

__all__ = ["set_config"]


class _Field(NamedTuple):
    default: object
    expected: str
    accepts: Callable[[Any], bool]


def _is_range(value: object) -> bool:
    if not isinstance(value, list) or [type(bound) for bound in value] != [int, int]:
        return False
    return bool(0 <= value[0] <= value[1])


_ENABLE = _Field(False, "a bool", lambda value: isinstance(value, bool))
_TUNING_RANGE = _Field([1, 10], "a list of two ints with 0 <= start <= stop", _is_range)
_TUNING_STEPS = _Field(500, "an int of 1 or more", lambda value: type(value) is int and value >= 1)
_SECTIONS = {
    "kernel": {"enable": _ENABLE, "tuning_range": _TUNING_RANGE},
    "layout": {"enable": _ENABLE},
    "dataloader": {"enable": _ENABLE, "tuning_steps": _TUNING_STEPS},
}
_settings: dict[tuple[str, str], object] = {}


def set_config(config: Mapping[str, Any] | str | os.PathLike[str] | None = None) -> None:
    """Apply a dict of sections, or the JSON file that holds one. `None` turns every section on.

    Fields that are left out keep their values. A loader reads the settings when it is built.
    """
    problems: list[str] = []
    if config is None:
        config = {section: {"enable": True} for section in _SECTIONS}
    elif isinstance(config, str | os.PathLike):
        config = _read_file(local_path(config, "config"), problems)
    elif not isinstance(config, Mapping):
        raise TypeError(f"config must be a dict, a path or None, found {type(config).__name__}")
    accepted = _accepted_fields(config, problems)
    # Warn first: where warnings are errors, nothing has changed.
    for problem in problems:
        warnings.warn(f"autotune: {problem}", UserWarning, stacklevel=2)
    _settings.update(accepted)


def setting(section: str, name: str) -> Any:
    """The value in force, for the parts of trainref that tune."""
    return _settings.get((section, name), _SECTIONS[section][name].default)


def _read_file(path: Path, problems: list[str]) -> Mapping[str, Any]:
    def noting_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, value in pairs:
            if key in entries:
                problems.append(f"{path} gives {key!r} twice in one object; the last is used")
            entries[key] = value
        return entries

    try:
        # Given bytes, json detects a BOM, UTF-16 and UTF-32.
        content = json.loads(path.read_bytes(), object_pairs_hook=noting_repeats)
    except (OSError, ValueError, RecursionError) as error:
        problems.append(f"cannot read {path} as JSON, so nothing changed: {error}")
        return {}
    if not isinstance(content, dict):
        problems.append(f"{path} must hold a JSON object, found {type(content).__name__}; nothing changed")
        return {}
    return content


def _accepted_fields(config: Mapping[str, Any], problems: list[str]) -> dict[tuple[str, str], object]:
    accepted: dict[tuple[str, str], object] = {}
    for section, entries in config.items():
        if section not in _SECTIONS:
            problems.append(_unknown("section", section, _SECTIONS))
            continue
        if not isinstance(entries, Mapping):
            problems.append(f"section {section!r} must be a dict, found {entries!r}; it is ignored")
            continue
        for name, value in entries.items():
            field = _SECTIONS[section].get(name)
            if field is None:
                problems.append(_unknown(f"{section} field", name, _SECTIONS[section]))
            elif field.accepts(value):
                accepted[section, name] = list(value) if isinstance(value, list) else value
            else:
                kept = setting(section, name)
                problems.append(
                    f"{section}.{name} must be {field.expected}, found {value!r}; it stays {kept}"
                )
    return accepted


def _unknown(kind: str, name: object, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(str(name).lower(), list(known), n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"expected one of {', '.join(known)}"
    return f"unknown {kind} {name!r} is ignored; {hint}"
