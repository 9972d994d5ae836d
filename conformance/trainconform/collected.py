"""The one test that `trainconform run` has pytest collect. The plugin gives it its cases."""

import pytest

from trainconform.plugin import settings_of
from trainconform.pytest_suite import run_as_test


def test_clause(clause_id: str, request: pytest.FixtureRequest) -> None:
    run_as_test(settings_of(request.config), clause_id, request)
