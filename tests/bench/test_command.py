"""`trainconform bench` as a user runs it."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from trainconform.bench import machine
from trainconform.bench.settings import Settings
from trainconform.cli import main
from trainconform.errors import UsageError
from trainconform.harness.waiting import wait_until
from trainconform.report.figures import KINDS
from verdicts import COMMAND, TESTS, still_running, trainconform

SMALL = ("--size", "1MiB", "--rounds", "3")


@pytest.mark.slow
def test_the_reference_has_every_figure(folder, tmp_path):
    report = tmp_path / "bench.json"
    files = ("--json", report, "--html", tmp_path / "page", "--markdown", tmp_path / "text")
    done = trainconform("bench", "reference", *SMALL, "--dir", folder, *files)
    assert done.returncode == 0, done.stdout + done.stderr
    measurements = json.loads(report.read_text())["bench"]["measurements"]
    assert [each["name"] for each in measurements] == list(KINDS)
    for each in measurements:
        # Under load, a short time may be lost in the noise.
        assert len(each["samples"]) == 3 or "within the noise" in each["reason"]
        assert "Probe." not in each["note"]
        for shown in (done.stdout, (tmp_path / "page").read_text(), (tmp_path / "text").read_text()):
            assert KINDS[each["name"]].title in shown


@pytest.mark.slow
def test_a_failure_is_shown_and_the_other_figures_are_still_taken(folder):
    chosen = ("--select", "*.blocked", "--select", "step")
    done = trainconform("bench", "bench.toys:FindsTheDiskFullBackend", *SMALL, "--dir", folder, *chosen)
    assert done.returncode == 1
    for text in (
        "failed: save.blocked",
        "No space left",
        "not measured: background.blocked",
        "1 of 3 figures",
    ):
        assert text in done.stdout


@pytest.mark.slow
def test_the_interval_is_for_the_given_time_between_failures(folder):
    arguments = ("--dir", folder, "--select", "save.blocked", "--mtbf", "100d")
    done = trainconform("bench", "bench.toys:ConsiderateBackend", *SMALL, *arguments)
    assert "With a failure every 2,400 h, save every 191 h." in done.stdout


@pytest.mark.slow
def test_with_nothing_measured_the_status_is_2(folder):
    done = trainconform("bench", "bench.toys:LoaderBackend", *SMALL, "--dir", folder, "--select", "step")
    assert (done.returncode, "does not cover model training" in done.stdout) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_file_and_no_process(sign, folder, tmp_path):
    pids, scratch, report = tmp_path / "pids", tmp_path / "scratch", tmp_path / "bench.json"
    scratch.mkdir()
    command = [*COMMAND, "bench", "bench.toys:HangsBackend", *SMALL, "--dir", folder, "--json", report]
    environment = os.environ | {"HUNG_PIDS": str(pids), "TMPDIR": str(scratch)}
    with subprocess.Popen(command, cwd=TESTS, env=environment, stderr=subprocess.PIPE, text=True) as process:
        assert wait_until(pids.exists, 120)
        assert list(folder.rglob("step-3"))
        process.send_signal(sign)
        errors = process.communicate()[1]
    if sign == signal.SIGKILL:
        assert wait_until(lambda: not (still_running(pids) or list(folder.iterdir())), 120)
    else:
        assert (process.returncode, errors) == (130, "trainconform: interrupted; no report was written\n")
        assert (still_running(pids), list(scratch.iterdir())) == ([], [])
    assert not report.exists()


@pytest.mark.slow
def test_a_disk_that_fills_up_ends_the_run_with_a_clear_error(folder):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))

    done = trainconform("bench", "bench.toys:ConsiderateBackend", *SMALL, "--dir", folder, preexec_fn=limit)
    assert done.returncode == 2
    assert f"cannot measure in {folder}" in done.stderr
    assert "Use a smaller --size or another --dir" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            (["--size", each], "--size must be a number above 0 with")
            for each in ("512", "0GiB", "nanMB", "1e9B")
        ),
        (["--size=-1GiB"], "such as 512MiB; found '-1GiB'"),
        (["--size", "0.5MiB"], "at least 1MiB"),
        (["--size", "999999999GiB"], "of memory, and"),
        (["--mtbf", "3"], "one of the units s, min, h, d"),
        (["--rounds", "2"], "from 3 to 100"),
        (["--patience", "nan"], "--patience must be"),
        (["--dir", "absent"], "a folder that exists"),
        (["--dir", "/proc", "--select", "step"], "cannot write in /proc"),
        (["--select", "restrat"], "Did you mean 'restart'?"),
        (["--json", "absent/bench.json"], "its folder does not exist"),
        (["--junit", "bench.xml"], "unrecognized arguments"),
    ],
)
def test_bad_usage(arguments, message, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["bench", "reference", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_without_pytest_benchmark_it_says_what_to_install(folder, monkeypatch):
    from trainconform.bench.runner import run_bench

    monkeypatch.setitem(sys.modules, "pytest_benchmark", None)
    with pytest.raises(UsageError, match=r'pip install "\.\[bench\]"'):
        run_bench(Settings.checked("reference", folder=folder))


@pytest.mark.parametrize(("text", "size"), [("512MiB", 2**29), ("1.5 gib", 3 * 2**29), ("2GB", 2 * 10**9)])
def test_sizes(text, size, folder):
    assert Settings.checked("reference", text).size == size


def test_too_little_space_is_found_before_the_run(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=8 * 2**20))
    with pytest.raises(UsageError, match=r"needs 9\.00 MiB of space in .*, and 8\.00 MiB is free"):
        machine.check_room(2**20, 5, folder)


def test_a_containers_limit_counts(folder, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("3000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 1500\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert machine.available_memory() == 2000


@pytest.mark.parametrize(("seconds", "count"), [(0.0, 0), (1e9, 1)])
def test_other_programs_work_is_warned_of(seconds, count, folder, monkeypatch):
    readings = iter([0.0, seconds])
    monkeypatch.setattr(machine.OtherWork, "_seconds", lambda _: next(readings))
    assert len(machine.OtherWork().warnings()) == count
