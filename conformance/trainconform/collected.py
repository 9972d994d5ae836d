"""The one test that `trainconform run` has pytest collect. The plugin gives it its cases."""

import pytest

from trainconform.embedding import run_as_test
from trainconform.plugin import settings_of


def test_clause(clause_id: str, request: pytest.FixtureRequest) -> None:
    run_as_test(settings_of(request.config), clause_id, request)
