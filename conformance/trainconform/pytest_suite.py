"""Clauses as pytest tests. Both `trainconform run` and another project's `suite(...)` go through here."""

import json
import warnings
from collections.abc import Callable
from dataclasses import asdict

import pytest

from trainconform.clauses import RUN_CLAUSES
from trainconform.errors import UsageError
from trainconform.judge import Judge
from trainconform.report.detail import as_text, qualifiers, remarks
from trainconform.result import Outcome
from trainconform.settings import Settings

RESULT_PROPERTY = "trainconform"
JUDGES = pytest.StashKey[dict[str, Judge | UsageError]]()
"""One judge, or the reason that there is none, for each `repr(settings)`."""


def make_test(settings: Settings) -> Callable[..., None]:
    @pytest.mark.parametrize("clause_id", settings.clauses)
    def test_conformance(clause_id: str, request: pytest.FixtureRequest) -> None:
        run_as_test(settings, clause_id, request)

    return test_conformance


def run_as_test(settings: Settings, clause_id: str, request: pytest.FixtureRequest) -> None:
    # So that pytest shows a skip at the user's test, not here.
    __tracebackhide__ = True
    judge = judge_for(settings, request.config)
    if isinstance(judge, UsageError):
        pytest.fail(str(judge), pytrace=False)
    result = judge.judge(RUN_CLAUSES[clause_id])
    request.node.user_properties.append((RESULT_PROPERTY, json.dumps(asdict(result))))
    if result.fails(settings.require_all):
        pytest.fail(as_text(result), pytrace=False)
    if result.incomplete or result.partial:
        # Without it, pytest's last line would be that of a whole run.
        reasons = "; ".join(filter(None, [result.partial, *result.incomplete]))
        kind = "incomplete" if result.incomplete else "partial"
        warnings.warn(f"{clause_id} is {kind}: {reasons}", pytest.PytestWarning, stacklevel=1)
    if result.outcome == Outcome.PASS and (lines := remarks(result)):
        request.node.add_report_section("call", "trainconform", "\n".join(lines))
    if result.outcome == Outcome.KNOWN:
        pytest.xfail("; ".join([result.reason, *qualifiers(result)]))
    if result.outcome.is_skip:
        pytest.skip(f"{result.outcome}: {result.message}")


def judge_for(settings: Settings, config: pytest.Config) -> Judge | UsageError:
    judges = config.stash.setdefault(JUDGES, {})
    key = repr(settings)
    if key not in judges:
        try:
            judges[key] = judge = Judge(settings)
            config.add_cleanup(judge.close)
        except UsageError as error:
            judges[key] = error
    return judges[key]
