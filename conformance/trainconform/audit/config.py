"""The audit's options in pyproject.toml, turned into the words of a command line."""

import argparse
import shlex
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainconform.errors import UsageError, did_you_mean
from trainconform.inputs import MIB, read_limited

TABLE = "[tool.trainconform.audit]"
_FILE = Path("pyproject.toml")


def configured(
    parser: argparse.ArgumentParser, given: Sequence[str]
) -> tuple[list[str], list[str], list[str]]:
    """The options and the command in the current folder's file, and the keys that `given` overrides."""
    table = _read_table()
    actions = {flag.lstrip("-"): each for each in parser._actions for flag in each.option_strings}
    del actions["h"], actions["help"]
    flags = {word[:2] if word.startswith("-n") else word.partition("=")[0] for word in given}
    options: list[str] = []
    overridden = []
    command = _words("command", table.pop("command", []))
    for spelled, value in table.items():
        if (key := spelled.replace("_", "-")) not in actions:
            raise UsageError(
                f"{_FILE}, {TABLE}: unknown option {spelled!r}.{did_you_mean(key, [*actions, 'command'])}"
            )
        if flags.isdisjoint(actions[key].option_strings):
            options += _as_options(key, value, actions[key])
        else:
            overridden.append(key)
    return options, command, overridden


def _read_table() -> dict[str, Any]:
    if not _FILE.is_file():
        return {}
    data = read_limited(_FILE, 4 * MIB, "the options in")
    # A file that does not mention the audit is none of its business, even if it is broken.
    if b"trainconform" not in data.replace(b"\0", b""):
        return {}
    try:
        table: Any = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError(f"{_FILE} is not UTF-8, which TOML requires") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{_FILE} is not valid TOML: {error}") from None
    for key in ("tool", "trainconform", "audit"):
        if key == "audit" and table.keys() - {key}:
            raise UsageError(
                f"{_FILE}: unknown key {min(table.keys() - {key})!r} in [tool.trainconform]; use {TABLE}"
            )
        if not isinstance(table := table.get(key, {}), dict):
            raise UsageError(f"{_FILE}: {TABLE} must be a table")
    return dict(table)


def _as_options(key: str, value: Any, action: argparse.Action) -> Iterator[str]:
    flag = action.option_strings[0]
    if action.nargs == 0:
        _require(isinstance(value, bool), key, "true or false", value)
        yield from [flag] if value else []
    elif key == "resume-args":
        yield f"{flag}={shlex.join(_words(key, value))}"
    else:
        is_repeated = isinstance(action.default, list)
        for each in value if is_repeated and isinstance(value, list) else [value]:
            kind = "a string or a list of strings" if is_repeated else "a number or a string"
            _require(type(each) in ((str,) if is_repeated else (str, int, float)), key, kind, value)
            try:
                if callable(action.type):
                    action.type(str(each))
            except (ValueError, argparse.ArgumentTypeError):
                raise UsageError(f"{_FILE}, {TABLE}: {key} cannot be {value!r}") from None
            yield f"{flag}={each}"


def _words(key: str, value: Any) -> list[str]:
    if isinstance(value, str):
        try:
            return shlex.split(value)
        except ValueError as error:
            raise UsageError(f"{_FILE}, {TABLE}: cannot split {key} into words: {error}") from None
    is_list = isinstance(value, list) and all(type(each) in (str, int, float) for each in value)
    _require(is_list, key, "a string or a list of strings", value)
    return [str(each) for each in value]


def _require(holds: bool, key: str, kind: str, value: Any) -> None:
    if not holds:
        raise UsageError(f"{_FILE}, {TABLE}: {key} must be {kind}; found {value!r}")
