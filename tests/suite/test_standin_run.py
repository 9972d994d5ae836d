"""The whole suite on the reference's GPU path, with the strict stand-in for CuPy."""

import json
from collections import Counter

import pytest

from trainconform.clauses import CLAUSES
from trainconform.errors import UsageError
from verdicts import REQUIRE_ALL, UNMEASURED_ON_REFERENCE, judge_all, other_than, run_report, trainconform

pytestmark = [pytest.mark.cupy, pytest.mark.slow]

BACKEND = "standin_backend:OnStandIn"
CARELESS = """
import contextlib, os, threading
import standin
from standin_backend import OnStandIn

def err(cupy):
    with contextlib.suppress(Exception):
        standin.gpu_of(cupy).fail("planted")

class InAThread(OnStandIn):
    def tensor(self):
        thread = threading.Thread(target=err, args=[self.cupy])
        thread.start()
        thread.join()
        return super().tensor()

class InAFinalizer(OnStandIn):
    def tensor(self):
        part = super().tensor()
        part.cycle = type("Cycle", (), {"__del__": lambda _: err(self.cupy)})()
        part.cycle.part = part
        return part

class InAFork(OnStandIn):
    def tensor(self):
        if os.fork() == 0:
            with contextlib.suppress(Exception):
                self.cupy.zeros(1)
            os._exit(0)
        os.wait()
        return super().tensor()

class InTheServer(OnStandIn):
    def __init__(self, device):
        super().__init__(device)
        self.cupy.cuda.runtime.getDeviceCount()
"""


@pytest.fixture
def careless(tmp_path, monkeypatch):
    (tmp_path / "careless.py").write_text(CARELESS)
    monkeypatch.syspath_prepend(tmp_path)


def test_the_gpu_path_passes_every_clause(tmp_path, monkeypatch):
    (log := tmp_path / "log").mkdir()
    monkeypatch.setenv("STANDIN_LOG", str(log))
    # As on a GPU, the first use of a kernel waits for a compiler.
    done, results = run_report(BACKEND, tmp_path, "-n", 2, "--patience", 60, *REQUIRE_ALL)
    assert other_than("pass", results) == UNMEASURED_ON_REFERENCE, done.stdout
    assert list(results) == list(CLAUSES)
    assert done.returncode == 0

    jobs = [json.loads(str(link.readlink())) for link in log.iterdir()]
    assert len(jobs) > len(CLAUSES)
    assert all(job["launches"] and job["syncs"] for job in jobs)
    work = " ".join(sum(map(Counter, jobs), Counter()))
    for due in ("adam", "dropout", "pinned h2d on a side stream", "pinned d2h on a side stream"):
        assert due in work

    report = (tmp_path / "report.json").read_text()
    assert json.loads(report)["backend"]["name"] == "reference-on-stand-in"
    assert "cuda" not in (report + done.stdout).lower()


@pytest.mark.sample
def test_the_gpu_path_passes_a_few_clauses():
    clauses = ["tensor.fill", "state.optimizer-round-trip", "resume.exact"]
    results = judge_all(BACKEND, *clauses, patience=60)
    assert [(each.clause, each.message) for each in results if each.outcome != "pass"] == []


def test_it_cannot_be_run_as_cuda():
    done = trainconform("run", BACKEND, "--device", "cuda")
    assert done.returncode == 2
    assert "does not run on 'cuda'" in done.stderr


@pytest.mark.parametrize(
    ("backend", "words"), [("InAThread", "planted"), ("InAFinalizer", "planted"), ("InAFork", "forked after")]
)
def test_a_mistake_that_nobody_raises_is_an_error(careless, backend, words):
    (result,) = judge_all(f"careless:{backend}", "tensor.fill")
    assert result.outcome == "error"
    assert words in result.message


def test_a_server_that_starts_the_stand_in_is_caught(careless):
    with pytest.raises(UsageError, match="started before the fork"):
        judge_all("careless:InTheServer")
