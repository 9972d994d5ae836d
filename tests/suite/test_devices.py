"""`--device cuda` with no GPU, and what the harness does about a device's habits."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from trainconform.clauses import CLAUSES
from trainconform.errors import UsageError
from trainconform.judge import Judge
from trainconform.settings import Settings
from verdicts import UNMEASURED_ON_REFERENCE, judge_all, needs_strace, other_than, run_report, trainconform

# A fork inherits the mark of a start, and can do nothing with it.
MOCK_DRIVER = """
#include <unistd.h>
static int owner;
int cuInit(unsigned flags) { if (!owner) owner = getpid(); return owner == getpid() ? 0 : 3; }
int cuDeviceGetCount(int *count) { *count = 1; return owner == getpid() ? 0 : 3; }
"""


def has_a_driver():
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


@pytest.fixture(params=["no CuPy", pytest.param("no driver", marks=pytest.mark.cupy)])
def cause_and_cure(request, tmp_path, monkeypatch):
    if request.param == "no CuPy":
        (tmp_path / "cupy.py").write_text(
            "raise ModuleNotFoundError(\"No module named 'cupy'\", name='cupy')"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return ["CuPy", "pip install"]
    if has_a_driver():
        pytest.skip("this machine has a CUDA driver")
    return ["driver", "nvidia-smi"]


@pytest.mark.parametrize("workers", [[], ["-n", 2]])
def test_with_no_gpu_nothing_passes_and_one_message_says_why(cause_and_cure, workers, tmp_path):
    done = trainconform("run", "reference", "--device", "cuda", "--json", tmp_path / "report.json", *workers)
    assert (done.returncode, done.stdout) == (2, "")
    assert [words for words in cause_and_cure if words not in done.stderr] == []
    assert done.stderr.count("cannot run on cuda here: ") == 1
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "report.json").exists()


@pytest.mark.slow
def test_with_no_gpu_each_embedded_test_fails(cause_and_cure, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        'from trainconform import suite\ntest_it = suite("reference", select="tensor", device="cuda")\n'
    )
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1].startswith("2 failed in")
    assert [words for words in cause_and_cure if words not in done.stdout] == []
    assert "Traceback" not in done.stdout


def test_a_device_is_tried_before_any_clause():
    done = trainconform("run", "like_a_gpu:LacksItsDevice", "--device", "cuda")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        "trainconform: the backend cannot run on cuda here: there is no device: plug one in\n"
    )
    with pytest.raises(UsageError, match=r"(?s)killed by SIGABRT.* in start"):
        judge_all("like_a_gpu:DiesAtTheStart")


def test_a_silent_fallback_to_the_cpu_is_refused(tmp_path):
    (tmp_path / "fallback.py").write_text(
        "import numpy, trainref\n"
        "from trainconform.adapters.reference import ReferenceBackend\n"
        "trainref.device.import_cupy = lambda: numpy\n"
        "trainref.set_device = lambda name: None\n"
    )
    done = trainconform("run", "fallback:ReferenceBackend", "--device", "cuda", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "keeps a tensor at CPUPlace" in done.stderr


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs Linux and a C compiler")
@pytest.mark.parametrize(("backend", "forks"), [("LoadsTheDriver", True), ("StartsCudaEarly", False)])
def test_a_server_that_has_started_cuda_is_never_forked(backend, forks, tmp_path, monkeypatch):
    library = tmp_path / "mock.so"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=MOCK_DRIVER, text=True, check=True)
    monkeypatch.setenv("MOCK_DRIVER", str(library))
    with closing(Judge(Settings.checked(f"like_a_gpu:{backend}"))) as judge:
        assert judge.backend.fork_safe == forks
        for clause in ("state.round-trip", "loader.no-leftovers", "crash.second-writer"):
            result = judge.judge(CLAUSES[clause])
            assert result.outcome == "pass", result.message


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs Linux and a C compiler")
def test_asking_whether_cuda_has_started_loads_no_driver(tmp_path):
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(command, input=MOCK_DRIVER, text=True, check=True)
    script = (
        "import ctypes; from trainconform.harness.cuda import has_started\n"
        "print(has_started(), 'libcuda' in open('/proc/self/maps').read())\n"
        "driver = ctypes.CDLL('libcuda.so.1'); print(has_started()); driver.cuInit(0); print(has_started())"
    )
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    shown = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert shown.split() == ["False", "False", "False", "True"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(
    ("backend", "clause"),
    [
        ("LikeAGpu", "loader.no-leftovers"),
        ("LikeAGpu", "crash.second-writer"),
        ("LikeAGpu", "crash.never-zero-snapshots"),
        ("LikeAGpu", "crash.write-error-reported"),
        pytest.param("LikeAGpu", "crash.synced-before-delete", marks=needs_strace),
        pytest.param("LikeAGpu", "crash.sync-error", marks=needs_strace),
        pytest.param("Unsteady", "crash.write-error-reported", marks=needs_strace),
    ],
)
def test_a_drivers_habits_are_no_violation(backend, clause, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNEL_CACHE", str(tmp_path))
    (result,) = judge_all(f"like_a_gpu:{backend}", clause)
    assert result.outcome == "pass", f"{result.message}\n{result.output}"


def test_a_second_job_that_cannot_have_the_device_is_no_verdict():
    (result,) = judge_all("like_a_gpu:HasRoomForOne", "crash.second-writer")
    assert (result.outcome, result.message) == ("not-run", "the device is busy")


def test_a_gpu_gets_more_patience_by_default():
    cpu, cuda = (Settings.checked("reference", device=device) for device in ("cpu", "cuda"))
    assert cuda.patience > cpu.patience
    assert (
        cuda.rerun_command("tensor.fill") == "trainconform run reference --select tensor.fill --device cuda"
    )
    assert Settings.checked("reference", device="cuda", patience=5).patience == 5


@pytest.mark.gpu
def test_the_reference_passes_every_clause_on_a_gpu(tmp_path):
    done, results = run_report("reference", tmp_path, "--device", "cuda", "-n", 4, timeout=3 * 3600)
    assert other_than("pass", results) == UNMEASURED_ON_REFERENCE, done.stdout
    assert list(results) == list(CLAUSES)
    assert json.loads((tmp_path / "report.json").read_text())["backend"]["device"] == "cuda"
    assert done.returncode == 0
