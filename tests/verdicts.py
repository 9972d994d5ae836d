"""Helpers for tests that run the suite."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

import needs
import warm
from trainconform.clauses import CLAUSES, RUN_CLAUSES
from trainconform.faults import seccomp, strace
from trainconform.judge import Judge
from trainconform.settings import Settings

TESTS = Path(__file__).parent
COMMAND = [sys.executable, "-m", "trainconform"]
ON_SYNCS = ("crash.synced-before-delete", "crash.power-cut", "crash.sync-error")
ON_RANKS_SAVES = [
    f"parallel.{name}" for name in ("kill-during-save", "write-error", "no-mixed-steps", "damaged-shard")
]
UNMEASURED = dict.fromkeys([*ON_SYNCS, *ON_RANKS_SAVES] if strace.why_unavailable() else (), "not-run")
HAS_MPI = not needs.missing_for("mpi")
REQUIRE_ALL = ["--require-all"] if needs.under_ci() else []
PARALLEL = [clause.id for clause in CLAUSES.values() if clause.area == "parallel"]
# These are unsupported before any rank would start.
_UNSUPPORTED_ON_PADDLE = ("parallel.overflow-skips-step", "parallel.async-isolated")
PADDLE_ON_RANKS = [clause for clause in PARALLEL if clause not in _UNSUPPORTED_ON_PADDLE]
UNMEASURED_ON_REFERENCE = UNMEASURED | dict.fromkeys([] if HAS_MPI else PARALLEL, "not-run")
needs_strace = pytest.mark.skipif(bool(strace.why_unavailable()), reason=strace.why_unavailable())
needs_seccomp = pytest.mark.skipif(bool(seccomp.why_unavailable()), reason=seccomp.why_unavailable())


def skip_without_rwf_dsync(program):
    """A Python that was built against an old C library, as conda's is, lacks it."""
    if "RWF_DSYNC" in program and not hasattr(os, "RWF_DSYNC"):
        pytest.skip("this Python has no os.RWF_DSYNC")


def judge_all(backend, *clause_ids, on=None, **options):
    """The results of these clauses, in this order, from one load of the backend. `on` is a running store."""
    imported = ["faulty"] if backend.startswith("faulty:") else []
    imported += ["boto3"] if on else []
    settings = Settings.checked(backend, **options | ({"store": on.kind} if on else {}))
    with warm.servers(*imported), closing(Judge(settings, on)) as judge:
        return [judge.judge(RUN_CLAUSES[clause_id]) for clause_id in clause_ids]


def trainconform(*arguments, cwd=TESTS, timeout=1200, **options):
    """Run the command; by default in tests/, where the test backends can be imported.

    It starts as a fork, unless an option other than `env` asks something of `subprocess.run`.
    """
    command = [*COMMAND, *map(str, arguments)]
    if options.keys() <= {"env"}:
        return warm.run_command(command, cwd=cwd, timeout=timeout, **options)
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=timeout, **options)


def in_a_shell():
    """An environment in which `trainconform` and `python` are these, and can import the test backends."""
    return os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")])),
    }


def still_running(pid_file):
    living = []
    for pid in map(int, pid_file.read_text().split()):
        with suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                living.append(pid)
    return living


def run_report(backend, tmp_path, *arguments, **options):
    """The finished command, and its JSON results by clause."""
    grades_a_shipped_backend = backend.isalpha() and "--select" not in arguments
    if grades_a_shipped_backend:
        arguments += (*REQUIRE_ALL,)
    done = trainconform("run", backend, "--json", tmp_path / "report.json", *arguments, **options)
    assert (tmp_path / "report.json").exists(), done.stderr
    if (kept := os.environ.get("KEEP_REPORTS")) and grades_a_shipped_backend:
        Path(kept).mkdir(parents=True, exist_ok=True)  # for the matrix: see tox.ini
        store = f"_{arguments[arguments.index('--store') + 1]}" if "--store" in arguments else ""
        shutil.copy(tmp_path / "report.json", Path(kept, f"{backend}{store}.json"))
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    return done, {result["clause"]: result for result in results}


def other_than(outcome, results):
    return {clause: result["outcome"] for clause, result in results.items() if result["outcome"] != outcome}
