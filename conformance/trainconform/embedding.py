"""Clauses as pytest tests. Both `trainconform run` and another project's `suite(...)` go through here."""

import json
from collections.abc import Callable
from dataclasses import asdict

import pytest

from trainconform.clauses import CLAUSES
from trainconform.errors import UsageError
from trainconform.judge import Judge
from trainconform.report.detail import as_text
from trainconform.report.result import Outcome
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
    judge = _judge_for(settings, request.config)
    if isinstance(judge, UsageError):
        pytest.fail(str(judge), pytrace=False)
    result = judge.judge(CLAUSES[clause_id])
    request.node.user_properties.append((RESULT_PROPERTY, json.dumps(asdict(result))))
    if result.is_unexpected:
        pytest.fail(as_text(result), pytrace=False)
    if result.outcome == Outcome.KNOWN:
        pytest.xfail(result.reason)
    if result.outcome.is_skip:
        pytest.skip(f"{result.outcome}: {result.message}")


def _judge_for(settings: Settings, config: pytest.Config) -> Judge | UsageError:
    judges = config.stash.setdefault(JUDGES, {})
    key = repr(settings)
    if key not in judges:
        try:
            judges[key] = judge = Judge(settings)
            config.add_cleanup(judge.close)
        except UsageError as error:
            judges[key] = error
    return judges[key]
