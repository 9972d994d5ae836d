import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from trainconform.clauses import CLAUSES
from trainconform.judge import Judge
from trainconform.settings import Settings
from verdicts import judge_all, still_running

WRAPPER = "state.wrapper-round-trip"


@pytest.mark.parametrize(
    ("backend", "outcome", "words"),
    [
        pytest.param("Hangs", "timeout", "it hung for 3 s", marks=pytest.mark.slow),
        ("Segfaults", "crash", "killed by SIGSEGV"),
        ("Exits", "crash", "exited with status 3"),
        ("KillsTheSupervisor", "crash", "supervises the adapter was killed by SIGKILL"),
        ("CallsSysExit", "error", "SystemExit"),
        ("Raises", "error", "KeyError: 'wrap is broken'"),
        ("LacksALibrary", "not-run", "pip install foo"),
    ],
)
def test_a_broken_method_costs_one_clause(backend, outcome, words):
    patience = 0.5 if backend == "Hangs" else None
    before, broken, after = judge_all(
        f"broken:{backend}", "state.buffers", WRAPPER, "state.buffers", patience=patience
    )
    assert [before.outcome, broken.outcome, after.outcome] == ["pass", outcome, "pass"]
    assert words in broken.message


@pytest.mark.parametrize(
    ("backend", "clause", "words"),
    [
        ("ReadsNothing", "state.round-trip", "read() returns must be a mapping"),
        ("ReadsOtherNames", "state.round-trip", "must have the names ['w0', 'b0', 'w1', 'b1']"),
        ("StateIsAList", "state.round-trip", "get_state() must return a mapping"),
        ("ArraysAreText", "state.file-round-trip", "must be a NumPy array"),
        ("StepsDoNothing", "state.buffers", "must move the running mean"),
        ("StepsDoNothing", "state.optimizer-round-trip", "dropping its state changes nothing"),
        ("StepsDoNothing", "state.tied-weights", "step() must change"),
        ("OverwritesNothing", "state.load-copies", "overwrite() did not change"),
        ("OverwritesNothing", "state.live-view", "overwrite() did not change"),
        ("PartIsAClass", "state.round-trip", "state() must return a StatePart"),
        ("TypoUnderTest", "state.mismatch-reported", "the adapter raised AttributeError"),
        ("AlwaysFailsToTrain", "snapshot.moved-folder", "no such device"),
        ("AlwaysFailsToTrain", "snapshot.zero-limit", "no such device"),
        ("TrainsNothing", "trainer.stops-at-limit", "never called probe.update"),
        ("CountsFromOne", "trainer.stops-at-limit", "must count 0, 1, 2"),
        ("ListsNoSnapshots", "snapshot.keeps-newest", "lists nothing"),
        ("ListsSteps", "snapshot.keeps-newest", "must return a list of Snapshot"),
        ("ListsInventedFiles", "snapshot.keeps-newest", "does not exist"),
        ("MisspellsAFeature", "snapshot.keeps-all", "Did you mean 'save_every'?"),
        ("TypoInAWorker", "loader.worker-randomness", "'generater' in a worker"),
        ("IsNeverHit", "crash.never-zero-snapshots", "the fault never fired"),
        ("BatchesAreNone", "loader.covers-epoch", "must be a NumPy array"),
        ("HasNoBatches", "loader.worker-error", "yields no batch"),
        ("WorkerCountIsText", "autotune.disabled-keeps-workers", "must be an integer"),
        ("WatchesWithNothing", "monitor.periodic", "start() and stop()"),
    ],
)
def test_nonsense_is_the_adapters_error(backend, clause, words):
    (result,) = judge_all(f"broken:{backend}", clause)
    assert result.outcome == "error", result.message
    assert words in result.message


def test_a_death_in_the_operation_under_test_is_a_violation_with_its_stack():
    (result,) = judge_all("broken:SegfaultsUnderTest", "state.mismatch-reported")
    assert (result.outcome, result.actual) == ("violation", "the process was killed by SIGSEGV")
    assert result.scenario == "eager mode; net/b1 is missing"
    assert "in segfault_under_test" in result.output


def test_a_feature_that_the_adapter_does_not_list_is_never_graded():
    snapshots, limit = judge_all("broken:SupportsNothing", "snapshot.keeps-newest", "trainer.stops-at-limit")
    assert snapshots.outcome == "unsupported" and "Plan.save_every" in snapshots.notes[0]
    assert limit.outcome == "pass"
    assert [note.startswith("not tried") for note in limit.notes] == [True, True]


@pytest.mark.parametrize(
    ("backend", "clause", "see"),
    [
        ("NeverResumes", "snapshot.moved-folder", "snapshot.holds-its-step"),
        ("TakesOneStepMore", "trainer.trigger-interval", "trainer.stops-at-limit"),
        ("LeavesOutBiases", "state.load-copies", "state.round-trip"),
        ("IgnoresTheSeed", "loader.order-ignores-workers", "loader.reshuffles"),
    ],
)
def test_a_clause_whose_control_fails_points_to_the_one_at_fault(backend, clause, see):
    (result,) = judge_all(f"faulty:{backend}", clause)
    assert result.outcome == "not-run"
    assert result.message.endswith(f"see {see}")


@pytest.mark.slow
def test_nothing_outlives_a_hung_clause(tmp_path, monkeypatch):
    monkeypatch.setenv("PIDS", str(tmp_path / "pids"))
    older = set(psutil.Process().children(recursive=True))
    # Not judge_all, whose server would be no child of ours.
    with closing(Judge(Settings.checked("broken:HangsWithDescendants", patience=0.5))) as judge:
        result = judge.judge(CLAUSES[WRAPPER])
    assert result.outcome == "timeout"
    assert "in hang_with_descendants" in result.output
    assert still_running(tmp_path / "pids") == []
    assert set(psutil.Process().children(recursive=True)) <= older


MAIN_THREAD_ENDS_FIRST = """
import ctypes, threading, time, psutil
from trainconform.harness import processes, waiting

def linger():
    threading.Thread(target=time.sleep, args=[30]).start()
    ctypes.CDLL(None).pthread_exit(None)

process = psutil.Process(processes.Fork(linger).pid)
assert waiting.wait_until(lambda: process.status() == psutil.STATUS_ZOMBIE)
processes.end_descendants()
assert not psutil.pid_exists(process.pid)
"""


def test_a_process_whose_main_thread_has_ended_is_ended_too():
    subprocess.run([sys.executable, "-c", MAIN_THREAD_ENDS_FIRST], check=True)


def test_a_backend_that_is_not_fork_safe_is_imported_in_each_child():
    results = judge_all("broken:ImportsAfresh", "state.round-trip", "state.optimizer-round-trip")
    assert [result.outcome for result in results] == ["pass", "pass"]
