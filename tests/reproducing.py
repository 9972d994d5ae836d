"""Helpers for tests that run the scripts in reproductions/."""

from pathlib import Path

import trainconform.adapters
from trainconform.known import read_deviations
from verdicts import TESTS

REPRODUCTIONS = TESTS.parent / "reproductions"


def known_clauses(backend):
    known_file = Path(trainconform.adapters.__file__).parent / backend / "known.toml"
    return [deviation.clause for deviation in read_deviations(known_file)]
