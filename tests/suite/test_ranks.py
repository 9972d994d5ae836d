"""The harness for several ranks: whom it blames, where ranks listen, and what they leave behind."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from trainconform.adapters.reference import parallel
from trainconform.backend import World
from trainconform.harness.waiting import wait_until
from verdicts import COMMAND, HAS_MPI, PARALLEL, TESTS, judge_all

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

_TRY = "from trainconform.harness import network as n; n.go_private(); raise SystemExit(not n.is_private())"
ON_MPI = """
from pathlib import Path
from odd_ranks import tell
from trainconform.adapters.reference import Parallel, ReferenceBackend
from trainconform.harness import network

class Telling(Parallel):
    def join(self, world, rank):
        joined = super().join(world, rank)
        tell(memory=[word for word in Path("/proc/self/maps").read_text().split() if "/dev/shm/" in word])
        return joined

class Tells(ReferenceBackend):
    def parallel(self):
        return Telling()

class Confined(Tells):
    def __init__(self, device):
        super().__init__(device)
        network.is_private = lambda: False
"""


@pytest.fixture(autouse=True)
def told(tmp_path, monkeypatch):
    """What the ranks have told so far."""
    (log := tmp_path / "log").mkdir()
    (tmp_path / "on_mpi.py").write_text(ON_MPI)
    monkeypatch.setenv("RANK_LOG", str(log))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return lambda: [json.loads(path.read_text()) for path in log.glob("*.json")]


@pytest.fixture
def private_network():
    if subprocess.run([sys.executable, "-c", _TRY]).returncode:
        pytest.skip("this machine allows no private network")


def living(facts):
    pids = [fact["pid"] for fact in facts]
    return [pid for pid in pids if psutil.pid_exists(pid)]


def test_clauses_share_one_launch_for_each_number_of_ranks(told):
    results = judge_all("odd_ranks:Tells", *PARALLEL[:4])
    assert [result.outcome for result in results] == ["pass"] * 4
    assert sorted((fact["size"], fact["rank"]) for fact in told()) == [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2)]
    assert "stage 1" in results[3].notes[0]
    assert not living(told())


def test_ranks_are_not_on_the_machines_network(told, private_network):
    judge_all("odd_ranks:Tells", PARALLEL[0])
    networks = {fact["network"] for fact in told()}
    assert networks and str(Path("/proc/self/ns/net").readlink()) not in networks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "clause"),
    [
        ("Spawned", "parallel.equals-one-process"),
        ("OnADevice", "parallel.equals-one-process"),
        ("OnADevice", "parallel.rank-failure-ends-job"),
        ("Confined", "parallel.equals-one-process"),
        ("HasNoLauncher", "parallel.hang-ends-job"),
        ("StartsSlowly", "parallel.hang-ends-job"),
        ("FirstRankSavesAlone", "parallel.one-snapshot-per-step"),
    ],
)
def test_other_habits_are_no_violation(backend, clause):
    (result,) = judge_all(f"odd_ranks:{backend}", clause)
    assert result.outcome == "pass", f"{result.message}\n{result.output}"


def test_an_error_about_unused_parameters_passes_with_a_note():
    (result,) = judge_all("odd_ranks:RefusesUnused", "parallel.unused-parameters")
    assert result.outcome == "pass"
    assert result.notes == [
        f"on {size} ranks it refuses: RuntimeError: w1 got no gradient" for size in (2, 3)
    ]


@pytest.mark.slow
def test_a_hang_in_one_clauses_scenario_costs_no_other_clause():
    results = judge_all("faulty:WaitsForUnusedGradient", *PARALLEL[:4], patience=3)
    assert [result.outcome for result in results] == ["pass", "pass", "violation", "pass"]
    assert "rank 1:" in results[2].output and "in reduce" in results[2].output


@pytest.mark.parametrize(
    ("backend", "clause", "outcome", "words"),
    [
        ("Typo", "sharded-equals-replicated", "error", "the adapter raised AttributeError"),
        ("ForgetsToClip", "equals-one-process", "error", "alone, the plan is not followed (SGD, clipped"),
        ("AllAreFirst", "ranks-start-equal", "error", "the ranks [0, 1]; found [0, 0]"),
        ("DiesJoining", "ranks-start-equal", "crash", "killed by SIGKILL"),
        pytest.param("NeverJoins", "ranks-start-equal", "timeout", "it hung", marks=pytest.mark.slow),
        ("BadLauncher", "rank-failure-ends-job", "not-run", "no such option"),
        ("FailsAtExit", "rank-failure-ends-job", "error", "a job in which no rank fails"),
        ("UnnamedSharding", "reshard", "error", "must set `sharding`"),
        ("NeverTrains", "one-snapshot-per-step", "error", "ValueError: no such option"),
        ("Unseeded", "resume-per-rank", "not-run", "two uninterrupted runs disagree"),
        ("Undeclared", "ranks-start-equal", "not-run", "allows no private network"),
    ],
)
def test_a_broken_adapter_gets_no_verdict(backend, clause, outcome, words):
    patience = 1 if outcome == "timeout" else None
    (result,) = judge_all(f"odd_ranks:{backend}", f"parallel.{clause}", patience=patience)
    assert result.outcome == outcome, result.message
    assert words in result.message + result.output


@pytest.mark.parametrize(
    ("backend", "outcome", "words"),
    [
        ("Refuses", "not-run", "refused to start 2 ranks, with status 1: Not as root. Or so."),
        ("IsAbsent", "not-run", "the launcher no-such-mpiexec cannot be started"),
        ("IsKilled", "crash", "killed by SIGKILL"),
        ("LosesARank", "crash", "status 4"),
    ],
)
def test_only_a_launcher_that_starts_no_rank_has_refused(backend, outcome, words):
    (result,) = judge_all(f"odd_launchers:{backend}", PARALLEL[0])
    assert result.outcome == outcome and words in result.message
    assert result.incomplete == ([result.message] if outcome == "not-run" else [])


def test_the_reference_tells_open_mpi_to_take_root_and_few_cores(tmp_path, monkeypatch):
    # It prints what it was told, with the names by which Open MPI 5 knows it.
    mpiexec = tmp_path / "mpiexec"
    mpiexec.write_text(
        '#!/bin/sh\necho "$OMPI_ALLOW_RUN_AS_ROOT$OMPI_ALLOW_RUN_AS_ROOT_CONFIRM" '
        '"$PRTE_MCA_rmaps_default_mapping_policy" "$PRTE_MCA_prte_tmpdir_base" "$1" "$2"\n'
    )
    mpiexec.chmod(0o755)
    monkeypatch.setattr(parallel.shutil, "which", lambda *_, **__: str(mpiexec))
    monkeypatch.setattr(parallel, "find_spec", lambda _: True)
    part = parallel.Parallel()
    said = subprocess.check_output(part.launch_command(World(3, tmp_path, ()), "script.py"), text=True)
    assert said == f"11 :oversubscribe {tmp_path} -n 3\n"
    assert not part.loopback_only, "so it runs only in a private network"


def test_one_fault_is_one_violation():
    results = judge_all("faulty:SumsGradients", *PARALLEL[:4])
    assert [result.outcome for result in results] == ["pass", "violation", "not-run", "not-run"]
    assert "see parallel.equals-one-process" in results[3].message


def test_a_false_claim_of_loopback_is_an_error(private_network):
    (result,) = judge_all("odd_ranks:ListensEverywhere", PARALLEL[0])
    assert result.outcome == "error"
    assert "loopback_only is set, but" in result.message and "0.0.0.0" in result.message


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_command_ends_the_ranks_and_frees_their_memory(number, told):
    with subprocess.Popen(
        [*COMMAND, "run", "odd_ranks:HangsWithSharedMemory", "--select", "parallel.rank-failure-ends-job"],
        env=os.environ | {"PYTHONPATH": str(TESTS)},
        cwd=Path(__file__).parent,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        assert wait_until(lambda: len(told()) == 2, 60)
        launcher = psutil.Process(told()[0]["pid"]).parent()
        assert all(Path(fact["memory"]).exists() for fact in told())
        command.send_signal(number)
    assert wait_until(lambda: not living(told()) and not launcher.is_running(), 60)
    assert wait_until(lambda: not any(Path(fact["memory"]).exists() for fact in told()), 60)


def test_without_mpi_the_reference_names_the_cure_and_runs_the_rest(tmp_path):
    (tmp_path / "no_mpi.py").write_text(
        "import sys\nsys.modules['mpi4py'] = None\n"
        "from trainconform.adapters.reference import ReferenceBackend\n"
    )
    *results, other = judge_all("no_mpi:ReferenceBackend", *PARALLEL, "state.wrapper-round-trip")
    assert {result.outcome for result in results} == {"not-run"}
    assert all("pip install mpi4py mpich" in result.message for result in results)
    assert other.outcome == "pass"


@pytest.mark.mpi
@pytest.mark.slow
@pytest.mark.skipif(not HAS_MPI, reason="needs mpiexec")
@pytest.mark.parametrize("backend", ["Tells", "Confined"])
def test_the_reference_passes_on_mpi_and_leaves_nothing(backend, told):
    if backend == "Confined" and not Path(sys.executable).with_name("mpiexec.gforker").exists():
        pytest.skip("needs MPICH's mpiexec.gforker")
    results = judge_all(f"on_mpi:{backend}", *PARALLEL)
    assert [(each.clause, each.message) for each in results if each.outcome != "pass"] == []
    memory = {path for fact in told() for path in fact["memory"]}
    assert memory and not [path for path in memory if Path(path).exists()]
    assert not living(told())
