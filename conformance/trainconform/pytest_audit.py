"""An audit as a pytest test, with one case for each clause."""

import shlex
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import pytest

from trainconform.audit.judge import AUDIT_CLAUSES
from trainconform.report.detail import as_text
from trainconform.report.json_report import read_report
from trainconform.result import Report
from trainconform.spec import select_clauses


def make_test(command: str | Sequence[str], options: Mapping[str, object]) -> Callable[..., None]:
    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    select, level = ([str(each) for each in _as_list(options.get(key, []))] for key in ("select", "level"))

    @cache
    def audit(folder: Path) -> Report | str:
        # In its own process, because the audit forks, and pytest may have threads.
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "report.json")
            arguments = ["-m", "trainconform", "audit", f"--json={path}", *_flags(options), "--", *words]
            done = subprocess.run([sys.executable, *arguments], cwd=folder, stderr=subprocess.PIPE)
            return read_report(path) if path.exists() else done.stderr.decode(errors="replace")

    @pytest.mark.parametrize("clause_id", [each.id for each in select_clauses(select, level, AUDIT_CLAUSES)])
    def test_audit(clause_id: str, request: pytest.FixtureRequest) -> None:
        __tracebackhide__ = True
        report = audit(request.config.rootpath)
        if isinstance(report, str):
            pytest.fail(report, pytrace=False)
        result = next((each for each in report.results if each.clause == clause_id), None)
        if result is None:
            pytest.skip("pyproject.toml does not select it")
        if result.fails(bool(options.get("require_all"))) or report.nothing_ran:
            pytest.fail(as_text(result), pytrace=False)
        if result.outcome.is_skip:
            pytest.skip(f"{result.outcome}: {result.message}")
        if result.incomplete:
            warnings.warn(
                f"{clause_id} is incomplete: {'; '.join(result.incomplete)}", pytest.PytestWarning, 1
            )

    return test_audit


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    for key, value in options.items():
        flag = "-n" if key == "n" else f"--{key.replace('_', '-')}"
        if key == "resume_args" and isinstance(value, list | tuple):
            yield f"{flag}={shlex.join(map(str, value))}"
        elif value is True:
            yield flag
        elif value is not False and value is not None:
            yield from (f"{flag}={each}" for each in _as_list(value))


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple) else [value]
