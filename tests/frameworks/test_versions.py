"""constraints.txt has the tested versions. The extras, the known deviations and the report agree with it."""

import json
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from frameworks.expected import EXPECTED, deviations
from trainconform import adapters
from verdicts import TESTS, trainconform


def test_the_extras_take_each_tested_version_and_pin_none():
    extras = tomllib.loads((TESTS.parent / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    requirements = [Requirement(line) for lines in extras.values() for line in lines]
    for requirement in requirements:
        if tested := adapters.TESTED_VERSIONS.get(requirement.name):
            assert tested in requirement.specifier
            assert "==" not in str(requirement.specifier)
    # These are installed apart, with --no-deps.
    assert adapters.TESTED_VERSIONS.keys() - {each.name for each in requirements} == {
        "paddlespeech",
        "litdata",
    }


@pytest.mark.parametrize("backend", EXPECTED)
def test_each_known_deviation_is_for_the_tested_version(backend):
    tested = adapters.find_target(backend).tested_versions
    for entry in deviations(backend):
        assert tested[entry.package or backend] in SpecifierSet(entry.versions), entry.clause


@pytest.mark.torch
@pytest.mark.sample
def test_an_untested_version_gets_a_note_in_each_report(tmp_path, monkeypatch):
    (metadata := tmp_path / "torchdata-99.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: torchdata\nVersion: 99.0\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = trainconform("run", "torch", "--select", "tensor.fill", "--json", "report.json", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    # torch itself is the tested release, whichever build of it is installed.
    (note,) = json.loads((tmp_path / "report.json").read_text())["backend"]["notes"]
    assert f"tested with torchdata {adapters.TESTED_VERSIONS['torchdata']}, and this is 99.0" in note
    assert note in done.stdout
    trainconform("report", "report.json", "--html", "report.html", cwd=tmp_path)
    assert note in (tmp_path / "report.html").read_text()
