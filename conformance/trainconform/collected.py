"""The one test that `trainconform run` has pytest collect. The plugin gives it its cases."""

import json
from dataclasses import fields

import pytest

from trainconform.errors import UsageError
from trainconform.harness.loading import Graded
from trainconform.plugin import BACKEND_PROPERTY, REFUSAL_PROPERTY, settings_of
from trainconform.pytest_suite import judge_for, run_as_test


@pytest.fixture(autouse=True)
def _report_the_backend(request: pytest.FixtureRequest) -> None:
    judge = judge_for(settings_of(request.config), request.config)
    if isinstance(judge, UsageError):
        request.node.user_properties.append((REFUSAL_PROPERTY, str(judge)))
    else:
        graded = {each.name: getattr(judge.backend, each.name) for each in fields(Graded)}
        request.node.user_properties.append((BACKEND_PROPERTY, json.dumps(graded)))


def test_clause(clause_id: str, request: pytest.FixtureRequest) -> None:
    run_as_test(settings_of(request.config), clause_id, request)
