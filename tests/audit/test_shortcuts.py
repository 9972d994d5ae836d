"""Warm starts and parallel runs must not change a verdict."""

import sys

import pytest

from auditing import audited, job, only, set_up
from verdicts import needs_strace, other_than

pytestmark = [pytest.mark.slow, needs_strace]
WARM = "forks of a process"
EXACT = only("repeatable", "resumes", "exact-resume")
SCRIPT = """
import os, pickle, sys
from pathlib import Path
{before}
import numpy as np
import numpy.random
import library

out = Path(sys.argv[1])
path = out / "checkpoint"
weights = {{name: np.zeros(9) + at for at, name in enumerate("abcdefghijkl")}}
order, start = sorted(weights), 0
{setup}
if path.exists():
    start, values = pickle.loads(path.read_bytes())
    weights = dict(zip(order, values))
for step in range(start, 4):
    weights = {{name: 0.9 * each + {noise} for name, each in weights.items()}}
    (out / "draft").write_bytes(pickle.dumps((step + 1, [weights[name] for name in order])))
    (out / "draft").replace(path)
np.savez(out / "final.npz", **weights)
"""


def audit(tmp_path, *options, hash_seed="random", library="", before="", setup="", noise="1"):
    (packages := tmp_path / "site-packages").mkdir(exist_ok=True)
    (packages / "library.py").write_text(f"import os\n{library}")
    (tmp_path / "train.py").write_text(SCRIPT.format(before=before, setup=setup, noise=noise))
    command = [sys.executable, "train.py", "{out}"]
    return audited(
        tmp_path,
        command,
        *(options or EXACT),
        env={"PYTHONPATH": f"{packages}:{':'.join(sys.path)}", "PYTHONHASHSEED": hash_seed},
    )


def test_a_library_is_imported_a_few_times_for_all_the_runs(tmp_path):
    results = audit(tmp_path, "-n", "1", "--level", "core", library="print(file=open('imports', 'a'))")
    assert other_than("pass", results) == {}
    assert WARM in set_up(tmp_path)
    assert (
        len((tmp_path / "imports").read_text()) == 4 < int(set_up(tmp_path).splitlines()[-1].split()[0]) / 3
    )


def test_a_checkpoint_in_the_order_of_a_set_is_caught(tmp_path):
    assert other_than("pass", audit(tmp_path, setup="order = list(set(weights))")) == {
        "exact-resume": "violation"
    }
    assert WARM not in set_up(tmp_path)


def test_a_hash_seed_that_the_user_has_fixed_is_kept_and_reported(tmp_path):
    assert other_than("pass", audit(tmp_path, hash_seed="7", setup="order = list(set(weights))")) == {}
    assert "PYTHONHASHSEED=7" in set_up(tmp_path)


@pytest.mark.parametrize(
    ("library", "noise"),
    [
        ("", "hash('a') % 1009"),
        ("", "np.random.rand()"),
        ("import random; generator = random.Random()", "library.generator.random()"),
    ],
)
def test_what_forks_would_share_still_makes_runs_differ(tmp_path, library, noise):
    assert audit(tmp_path, library=library, noise=noise)["repeatable"]["outcome"] == "violation"


def test_a_generator_that_only_a_first_run_seeds_is_caught(tmp_path):
    results = audit(tmp_path, setup="path.exists() or np.random.seed(0)", noise="np.random.rand()")
    assert other_than("pass", results) == {"exact-resume": "violation"}


def test_a_variable_that_is_set_before_an_import_is_seen_by_it(tmp_path):
    before = "assert 'SCALE' not in os.environ; os.environ['SCALE'] = '3'"
    results = audit(
        tmp_path, library="scale = int(os.environ.get('SCALE', 1))", before=before, noise="library.scale"
    )
    assert other_than("pass", results) == {}
    assert WARM in set_up(tmp_path)


@pytest.mark.parametrize(
    "library",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
        "import socket; pair = socket.socketpair()",
        "pid = os.getpid(); import atexit; atexit.register(lambda: pid == os.getpid() or os._exit(3))",
    ],
)
def test_a_library_that_cannot_be_forked_is_not(tmp_path, library):
    assert other_than("pass", audit(tmp_path, library=library)) == {}
    assert WARM not in set_up(tmp_path)


@pytest.mark.mpi
def test_a_job_that_starts_mpi_in_one_process_is_still_forked(tmp_path):
    library = "def detect():\n    from mpi4py import MPI"
    assert other_than("pass", audit(tmp_path, library=library, setup="library.detect()")) == {}
    assert WARM in set_up(tmp_path)


def test_the_scripts_own_module_still_shadows_a_library(tmp_path):
    (tmp_path / "settings.py").write_text("rate = 2")
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "settings.py").write_text("rate = 1")
    assert (
        other_than("pass", audit(tmp_path, library="from settings import rate", noise="library.rate")) == {}
    )
    assert WARM not in set_up(tmp_path)


def test_a_wrapper_runs_every_time(tmp_path):
    command = ["sh", "-c", 'echo >>starts; exec "$@"', "sh", *job("numpy")]
    audited(tmp_path, command, *EXACT)
    assert len((tmp_path / "starts").read_text()) == int(set_up(tmp_path).splitlines()[-1].split()[0])


@pytest.mark.parametrize("when", ["True", "path.exists()"])
def test_a_job_that_cannot_run_beside_itself_passes(tmp_path, when):
    setup = f"if {when}: import time; os.mkdir('lock'); time.sleep(0.5); os.rmdir('lock')"
    assert other_than("pass", audit(tmp_path, "-n", "2", *EXACT, setup=setup)) == {}


def test_restarts_that_corrupt_each_other_are_repeated_alone(tmp_path):
    setup = (
        "import time; mine = str(os.getpid()); shared = Path('shared')\n"
        "if path.exists(): shared.write_text(mine); time.sleep(0.5); mine = shared.read_text()"
    )
    results = audit(tmp_path, "-n", "2", *EXACT, setup=setup, noise="(mine != str(os.getpid()))")
    assert other_than("pass", results) == {}
