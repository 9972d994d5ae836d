"""The pytest plugin that `trainconform run` loads with `-p`.

It is no entry point, so installing the suite changes nobody's pytest.
"""

import json

import pytest

from trainconform.settings import Settings

OPTION = "--trainconform-settings"
BACKEND_PROPERTY, REFUSAL_PROPERTY = "trainconform-backend", "trainconform-refusal"
"""A test's set-up reports one of these: the `Graded` as JSON, or why the backend was not loaded."""


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(OPTION, help="the run's settings, as JSON")


def settings_of(config: pytest.Config) -> Settings:
    return Settings(**json.loads(config.getoption(OPTION)))


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    metafunc.parametrize("clause_id", settings_of(metafunc.config).clauses)
