"""The verdicts that each shipped backend should get, from its known.toml and from expected.toml."""

import tomllib
from pathlib import Path

from trainconform import adapters
from trainconform.clauses import CLAUSES
from trainconform.known import read_deviations

ADAPTERS = Path(adapters.__file__).parent
EXPECTED = tomllib.loads(Path(__file__).with_name("expected.toml").read_text())


def deviations(backend, storage="disk"):
    return [each for each in read_deviations(ADAPTERS / backend / "known.toml") if storage in each.storage]


def listed(backend, key):
    areas = EXPECTED[backend].get(key, {})
    return [f"{area}.{name}" for area, names in areas.items() for name in names.split()]


def outcomes(backend):
    expected = dict.fromkeys(CLAUSES, EXPECTED[backend]["others"])
    expected |= {entry.clause: "known" for entry in deviations(backend)}
    for outcome in ("pass", "unsupported", "not-run"):
        expected |= dict.fromkeys(listed(backend, outcome), outcome)
    return expected


def passing_option(entry):
    """In a shipped known.toml, `cure` begins with the option's name. Any further sentence is its drawback."""
    return entry.cure.partition(". ")[0]
