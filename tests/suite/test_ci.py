"""tox.ini, the workflow and .ci/run agree, and together they run every test and excuse no missing program."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict

import pytest
import yaml

from faulty import FAULTS
from verdicts import TESTS, needs_strace

ROOT = TESTS.parent
ON_REQUEST = {"bench", "gpu", "perf"}
COLLECT = """
import json, pathlib, sys, pytest

class Lister:
    items = []

    def pytest_itemcollected(self, item):
        self.items.append(item)

status = pytest.main(["--collect-only", "-qqq"], plugins=[Lister()])
markers = {item.nodeid: [marker.name for marker in item.iter_markers()] for item in Lister.items}
pathlib.Path(sys.argv[1]).write_text(json.dumps(markers))
sys.exit(status)
"""
# A part of a test's id for each area that has no clauses, or has more to it than its clauses.
AREAS = [
    "audit/generated/",
    "audit/test_",
    "bench/",
    "faults/",
    "reference/core/",
    "reference/cuda/",
    "reference/distributed/test_together",
    "reference/jit/",
    "reference/loader/",
    "reference/onnx_export/",
    "reference/serialization/",
    "reference/static/",
    "reference/text/",
    "reference/training/",
    "report/test_audit_page",
    "report/test_matrix_page",
    "stores/",
    "suite/test_ranks",
    "suite/test_standin_run",
    "suite/test_real_framework",
]


@pytest.fixture(scope="module")
def tox(tmp_path_factory):
    def tox(*arguments):
        command = [sys.executable, "-m", "tox", *arguments, "--colored", "no"]
        command += ["--workdir", tmp_path_factory.mktemp("tox")]
        return subprocess.check_output(command, cwd=ROOT, text=True)

    return tox


@pytest.fixture(scope="module")
def commands(tox):
    """Each environment's commands, as lists of words."""
    config = configparser.ConfigParser(interpolation=None)
    config.read_string(tox("config", "-e", "ALL", "-k", "commands"))
    return {
        name.removeprefix("testenv:"): [
            shlex.split(line) for line in section["commands"].strip().splitlines()
        ]
        for name, section in config.items()
        if "commands" in section
    }


def environments_of_the_workflow():
    for job in yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())["jobs"].values():
        script = "\n".join(step.get("run", "") for step in job["steps"])
        for name in re.findall(r"^tox -e (\$\{\{ matrix.env }}|\w+)", script, re.MULTILINE):
            yield from job["strategy"]["matrix"]["env"] if "matrix" in name else [name]


def test_the_workflow_runs_the_default_and_full_environments_which_are_all_but_three(tox, commands):
    default = tox("list", "-d", "--no-desc").split()
    full = tox("list", "-m", "full", "--no-desc").split()
    assert sorted(environments_of_the_workflow()) == sorted(default + full)
    assert commands.keys() - {*default, *full} == ON_REQUEST


def test_ci_runs_the_readmes_test_command_with_ci_set():
    (command,) = re.findall(r"^.*\.venv/bin/tox\b.*$", (ROOT / "README.md").read_text(), re.MULTILINE)
    lines = (ROOT / ".ci" / "run").read_text().splitlines()
    assert lines.index("export CI=true") < lines.index(command)


def selected(command, tests):
    """The tests that a command runs. An expression of markers is one of Python's too."""
    if command[0] != "pytest":
        return set()
    expression = compile(command[command.index("-m") + 1] if "-m" in command else "True", "-m", "eval")
    paths = tuple(word for word in command if word.startswith(("tests", "perf"))) or "tests"
    return {
        test
        for test, markers in tests.items()
        if test.startswith(paths)
        and eval(expression, {}, defaultdict(bool, dict.fromkeys(markers, True)))
        and ("gpu" not in markers or "cuda" in command)
    }


@pytest.mark.slow
@pytest.mark.cupy
@pytest.mark.sample
def test_every_test_has_an_environment_and_the_default_has_every_area(commands, tmp_path):
    """Without CuPy, its tests would not be collected."""
    subprocess.run([sys.executable, "-c", COLLECT, tmp_path / "tests.json"], cwd=ROOT, check=True)
    tests = json.loads((tmp_path / "tests.json").read_text())
    run_by = {name: {test for each in commands[name] for test in selected(each, tests)} for name in commands}

    in_ci = set().union(*(run_by[name] for name in environments_of_the_workflow()))
    on_a_gpu = {test for test in run_by["gpu"] if "gpu" in tests[test]}
    assert tests.keys() - in_ci - on_a_gpu == set()

    assert [area for area in AREAS if not any(area in test for test in run_by["tests"])] == []
    faulty = {test.partition("[")[2][:-1] for test in run_by["tests"] if "test_faulty_backends" in test}
    assert faulty >= FAULTS.keys()


def run_pytest(tmp_path, test, hidden, **variables):
    """Run one test on a machine that lacks a program or a module."""
    (programs := tmp_path / "bin").mkdir()
    for name in {"strace", "g++", "mpiexec", "chromium", "true"} - {hidden}:
        if path := shutil.which(name):
            (programs / name).symlink_to(path)
    code = f"import sys, pytest; sys.modules[{hidden!r}] = None; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "-q", "-rs", "-p", "no:cacheprovider", f"tests/suite/{test}"]
    environment = os.environ | {"PATH": str(programs), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"} | variables
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@needs_strace
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(
    ("hidden", "test", "ci", "status"),
    [
        ("strace", "test_upstream_page.py", "true", pytest.ExitCode.USAGE_ERROR),
        ("g++", "test_upstream_page.py", "true", pytest.ExitCode.USAGE_ERROR),
        ("chromium", "../report/test_matrix_page.py", "true", pytest.ExitCode.TESTS_FAILED),
        (
            "mpi4py",
            "test_ranks.py::test_the_reference_passes_on_mpi_and_leaves_nothing",
            "true",
            pytest.ExitCode.TESTS_FAILED,
        ),
        ("torch", "test_real_framework.py", "true", pytest.ExitCode.TESTS_FAILED),
        ("torch", "test_real_framework.py", "", pytest.ExitCode.OK),
    ],
)
def test_what_is_missing_fails_under_ci_and_skips_elsewhere(hidden, test, ci, status, tmp_path):
    done = run_pytest(tmp_path, test, hidden, CI=ci)
    assert done.returncode == status, done.stdout + done.stderr
    assert re.search(rf"(need|these:) .*{re.escape(hidden)}", done.stdout + done.stderr)
