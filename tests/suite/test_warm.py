"""The forks in which the other tests start servers and commands behave like new Pythons."""

import os
import signal
import subprocess
import sys

import pytest

import warm
from verdicts import COMMAND, TESTS, trainconform

SURROUNDINGS = """
import os, sys, tempfile
print(sys.argv[1:], sys.path, os.getcwd(), tempfile.gettempdir(), os.environ["SEEN"], "GONE" in os.environ)
print(os.getsid(0) == os.getpid(), sorted(os.listdir("/proc/self/fd")), repr(sys.stdin.read()))
os.write(int(sys.argv[1]), b"passed on")
sys.exit("the end")
"""


def start(popen, folder, code, *arguments, **options):
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-c", code, *arguments]
        return popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=folder, **options)


def fork(*arguments, env=os.environ, **options):
    return warm.Process(warm.SERVER, *arguments, env=env, **options)


@pytest.mark.parametrize("new_session", [False, True])
def test_a_fork_finds_what_a_new_python_finds(new_session, tmp_path):
    start(fork, tmp_path, "import tempfile; tempfile.gettempdir()", env=os.environ | {"GONE": "1"}).wait()
    environment = os.environ | {"SEEN": "é", "TMPDIR": str(tmp_path)}
    found = []
    for popen in (subprocess.Popen, fork):
        with (tmp_path / "passed").open("w") as passed:
            options = {"pass_fds": [passed.fileno()], "start_new_session": new_session, "env": environment}
            status = start(popen, tmp_path, SURROUNDINGS, str(passed.fileno()), **options).wait()
        found.append((status, (tmp_path / "log").read_text(), (tmp_path / "passed").read_text()))
    assert found[0] == found[1]
    assert (found[1][0], found[1][2]) == (1, "passed on")


def test_one_fork_leaves_nothing_for_the_next(tmp_path):
    code = "import sys; del sys.modules['trainconform.clauses'].CLAUSES['tensor.fill']"
    assert [start(fork, tmp_path, code).wait() for _ in range(2)] == [0, 0]


def test_a_variable_that_python_reads_as_it_starts_takes_effect(tmp_path):
    code = "import sys; sys.exit(sys.flags.int_max_str_digits != 700)"
    assert start(fork, tmp_path, code, env=os.environ | {"PYTHONINTMAXSTRDIGITS": "700"}).wait() == 0


def test_a_wait_times_out_and_a_kill_is_told(tmp_path):
    process = start(fork, tmp_path, "import signal; signal.pause()")
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.01)
    os.kill(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL


@pytest.mark.parametrize("arguments", [["explain", "tensor.fill"], ["run", "broken:Nameless"]])
def test_the_command_answers_as_in_a_new_python(arguments):
    new = subprocess.run([*COMMAND, *arguments], cwd=TESTS, capture_output=True, text=True)
    assert vars(trainconform(*arguments)) == vars(new)
