"""The verdicts that each shipped backend should get, from its known.toml and from expected.toml."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

from trainconform import adapters
from trainconform.adapters.common import read_lacks
from trainconform.clauses import CLAUSES, RUN_CLAUSES
from trainconform.clauses.store.scope import why_not_on_a_store
from trainconform.known import read_deviations

ADAPTERS = Path(adapters.__file__).parent
EXPECTED = tomllib.loads(Path(__file__).with_name("expected.toml").read_text())
ON_STORES = tomllib.loads(Path(__file__).with_name("on_stores.toml").read_text())
REPRODUCTIONS = Path(__file__).parents[2] / "reproductions"


def deviations(backend, storage="disk"):
    path = ADAPTERS / backend / "known.toml"
    return [each for each in (read_deviations(path) if path.exists() else []) if storage in each.storage]


def lacks(backend):
    """What the framework lacks, and what its adapter does."""
    return read_lacks(ADAPTERS / backend / "lacks.toml")


def unexplained(results):
    """The unsupported results that do not say whether the framework or the adapter lacks the feature."""
    unsupported = [each for each in results.values() if each["outcome"] == "unsupported"]
    return {each["clause"]: each["notes"] for each in unsupported if not each["lacking_in"]}


def listed(backend, key, table=EXPECTED):
    areas = table[backend].get(key, {})
    return [f"{area}.{name}" for area, names in areas.items() for name in names.split()]


def outcomes(backend):
    expected = dict.fromkeys(CLAUSES, EXPECTED[backend]["others"])
    expected |= {entry.clause: "known" for entry in deviations(backend)}
    for outcome in ("pass", "unsupported", "not-run"):
        expected |= dict.fromkeys(listed(backend, outcome), outcome)
    return expected


def outcomes_on_a_store(backend):
    expected = {
        name: "unsupported" if why_not_on_a_store(each) else "pass" for name, each in RUN_CLAUSES.items()
    }
    expected |= {entry.clause: "known" for entry in deviations(backend, "s3")}
    for outcome in ("violation", "unsupported", "not-run"):
        expected |= dict.fromkeys(listed(backend, outcome, ON_STORES), outcome)
    return expected


def lines_of(script, *arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, script, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def passing_option(entry):
    """In a shipped known.toml, `cure` begins with the option's name. Any further sentence is its drawback."""
    return entry.cure.partition(". ")[0]
