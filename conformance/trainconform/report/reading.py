"""Reads a JSON report back. Fields that a later version has added are ignored."""

import json
import math
from collections import Counter
from dataclasses import fields
from pathlib import Path
from typing import Any

from trainconform.errors import UsageError
from trainconform.harness.loading import Graded
from trainconform.inputs import MIB, read_limited
from trainconform.report.json_report import FORMAT
from trainconform.result import Outcome, Report, Result

SIZE_LIMIT = 16 * MIB
_REQUIRED = object()
_KINDS = {str: "a string", list: "a list", dict: "an object", bool: "true or false", float: "a number"}


def read_report(path: Path) -> Report:
    data = read_limited(path, SIZE_LIMIT, "the report")
    try:
        return _parse(data, path)
    except RecursionError:
        raise UsageError(f"{path} is not a trainconform report: it is nested too deeply") from None


def _parse(data: bytes, path: Path) -> Report:
    try:
        # Given bytes, json detects a BOM and UTF-16.
        document = json.loads(data)
    except ValueError as error:
        raise UsageError(f"{path} is not a trainconform report: it is not valid JSON ({error})") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise UsageError(f"{path} is not a trainconform report, such as `trainconform run --json` writes")
    if version > FORMAT:
        raise UsageError(
            f"{path} has format {version}, and this trainconform reads up to {FORMAT}; upgrade it"
        )
    try:
        return _report(document)
    except UsageError as error:
        raise UsageError(f"{path} is not a trainconform report: {error}") from None


def _report(document: dict[str, Any]) -> Report:
    backend = _field(document, "backend", dict)
    graded = Graded(
        **{name: _field(backend, name, str) for name in ("name", "version", "device")},
        packages={name: str(version) for name, version in _field(backend, "packages", dict, {}).items()},
        options=_strings(backend, "options"),
        glue=_strings(backend, "glue"),
        notes=_strings(backend, "notes"),
    )
    results = [_result(entry) for entry in _field(document, "results", list)]
    if repeated := [
        clause for clause, count in Counter(each.clause for each in results).items() if count > 1
    ]:
        raise UsageError(f"it has two results for {repeated[0]}")
    return Report(graded, results, _field(document, "seconds", float, 0.0))


def _result(entry: Any) -> Result:
    clause, outcome = _field(entry, "clause", str), _field(entry, "outcome", str)
    if outcome not in list(Outcome):
        raise UsageError(f"{clause} has the outcome {outcome!r}, which is none of {', '.join(Outcome)}")
    known, course = _field(entry, "known", dict, None), _field(entry, "course", dict, None)
    return Result(
        clause,
        _field(entry, "level", str),
        Outcome(outcome),
        seconds=_field(entry, "seconds", float, 0.0),
        notes=_strings(entry, "notes"),
        incomplete=_strings(entry, "incomplete"),
        glue=_strings(entry, "glue"),
        passes_with=_strings(entry, "passes_with"),
        excused=[
            {name: _field(each, name, str, "") for name in ("scenario", "finding", "reason")}
            for each in _field(entry, "excused", list, [])
        ],
        known=None
        if known is None
        else {**known, **{name: _field(known, name, str, "") for name in ("reason", "link", "cure")}},
        stale=_field(entry, "stale", bool, False),
        course=None if course is None else {name: _steps(course, name) for name in ("straight", "resumed")},
        **{each.name: _field(entry, each.name, str, "") for each in fields(Result) if each.default == ""},
    )


def _steps(course: dict[str, Any], name: str) -> list[dict[str, Any]]:
    return [
        {
            "step": _field(entry, "step", float),
            "samples": [
                _field({"samples": each}, "samples", float) for each in _field(entry, "samples", list)
            ],
            "loss": _field(entry, "loss", float, None),
        }
        for entry in _field(course, name, list)
    ]


def _strings(table: Any, name: str) -> list[str]:
    return [_field({name: each}, name, str) for each in _field(table, name, list, [])]


def _field(table: Any, name: str, kind: type, default: Any = _REQUIRED) -> Any:
    if not isinstance(table, dict):
        raise UsageError(f"expected an object with `{name}`; found {json.dumps(table)[:40]}")
    value = table.get(name)
    if value is None and default is not _REQUIRED:
        return default
    is_number = type(value) in (int, float) and abs(value or 0) < 1e300 and math.isfinite(value or 0)
    if not (is_number if kind is float else isinstance(value, kind)):
        raise UsageError(f"`{name}` must be {_KINDS[kind]}; found {json.dumps(value)[:40]}")
    return value
