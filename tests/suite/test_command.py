import json
import os
import signal
import subprocess
from functools import partial
from importlib.metadata import distribution

import pytest

from trainconform.clauses import CLAUSES
from trainconform.cli import main
from trainconform.harness.waiting import wait_until
from verdicts import COMMAND, TESTS, run_report, still_running, trainconform

ONE = ("--select", "state.round-trip")


def refusal(capsys, *arguments):
    assert main(list(map(str, arguments))) == 2
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith("trainconform: ")
    return err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "required"),
        (["run", "referense"], "Did you mean 'reference'?"),
        (["run", "reference", "--select", "snapshot.keep-newest"], "Did you mean 'snapshot.keeps-newest'?"),
        (["run", "reference", "--select", "state.*", "--select", "lodaer.*"], "Did you mean 'loader.*'?"),
        (["run", "reference", "--level", "hard"], "the levels are core, strict, paddle"),
        (["run", "reference", *ONE, "--level", "strict"], "has the level strict"),
        (["run", "reference", "-n", "-1"], "whole number"),
        (["run", "reference", "--patience", "nan"], "above 0"),
        (["run", "reference", "--device", "tpu"], "the devices are cpu, cuda"),
        (["run", "plain:PlainBackend", "--device", "cuda"], "does not run on 'cuda'"),
        (["run", "adapter.py:Backend"], "expected module:Class"),
        (["run", "nowhere.deep:Backend"], "no module 'nowhere'"),
        (["run", "plain:PlainBakend"], "Did you mean 'PlainBackend'?"),
        (["run", "plain:PlainState"], "not a subclass"),
        (["run", "broken:Nameless"], "must set `name`"),
        (["run", "reference", "--known", "absent.toml"], "No such file"),
        (["run", "reference", "--json", "absent/report.json"], "its folder does not exist"),
        (["run", "reference", "--junit", "."], "it is a folder"),
        (["run", "reference", "--json", "r" * 300], "cannot write the report to rrr"),
        (["run", "reference", "--json", "r", "--junit", "./r"], "another argument names that file"),
        (["explain", "loader.cover-epoch"], "Did you mean 'loader.covers-epoch'?"),
    ],
)
def test_bad_input_gets_one_line(arguments, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    message = refusal(capsys, *arguments)
    assert words in message
    assert message.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("source", "words", "has_traceback"),
    [
        ("import no_such_framework", "needs the module 'no_such_framework'", False),
        ("import os; os.abort()", "was killed by SIGABRT", False),
        ("1 / 0", "ZeroDivisionError", True),
        ("def", "SyntaxError", False),
    ],
)
def test_an_adapter_that_cannot_be_imported(source, words, has_traceback, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(source)
    message = refusal(capsys, "run", "mine:Backend")
    assert words in message
    assert ("Traceback" in message) == has_traceback
    assert "importlib" not in message or "SIGABRT" in message


def test_a_missing_framework_gets_its_install_command(capsys, tmp_path, monkeypatch):
    (tmp_path / "paddle.py").write_text("raise ModuleNotFoundError(name='paddle')")
    monkeypatch.syspath_prepend(tmp_path)
    assert 'pip install ".[paddle]"' in refusal(capsys, "run", "paddle")


@pytest.mark.parametrize(
    "shell",
    ["exec $0 >/dev/full", "exec $0 >&-", 'rmdir "$PWD"; exec $0', "ln -s loop loop; exec $0 --json loop"],
)
def test_a_broken_surrounding_is_no_violation(shell, tmp_path):
    command = " ".join([*COMMAND, "run", "plain:PlainBackend", *ONE]).replace(" -m", " -P -m")
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    done = subprocess.run(
        ["sh", "-c", shell, command], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr


def test_list_explain_and_backends(capsys):
    assert main(["list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(CLAUSES)
    assert main(["list", "--select", "Trainer", "--level", "PADDLE"]) == 0
    assert capsys.readouterr().out.split()[:2] == ["trainer.extension-order", "paddle"]
    assert main(["explain", "snapshot.keeps-newest"]) == 0
    assert "exactly the N newest checkpoints remain" in capsys.readouterr().out
    assert main(["backends"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()][:2] == ["reference", "paddle"]


def test_a_backend_is_found_by_its_entry_point(tmp_path):
    metadata = tmp_path / "my_adapter-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my-adapter\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[trainconform.backends]\nmine = plain:PlainBackend\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert "from my-adapter" in trainconform("backends", env=environment).stdout
    assert "1 pass" in trainconform("run", "mine", *ONE, env=environment).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "clause", "status"),
    [
        ("faulty:RoundsToHalf", "state.round-trip", 1),
        ("broken:Segfaults", "state.wrapper-round-trip", 1),
        ("broken:Raises", "state.wrapper-round-trip", 2),
        ("broken:LacksALibrary", "state.wrapper-round-trip", 2),
        ("faulty:RoundsToHalf", "loader.*", 2),
    ],
)
def test_exit_status(backend, clause, status):
    assert trainconform("run", backend, "--select", clause).returncode == status


def test_a_violation_says_all_that_is_needed():
    shown = trainconform("run", "faulty:DeletesOneAtATime", "--select", "snapshot.l*").stdout
    block = shown[shown.index("violation: ") :].split("\n\n")[0].splitlines()[1:]
    fields = dict(line.split(maxsplit=1) for line in block)
    assert list(fields) == ["clause", "scenario", "checked", "expected", "actual", "cost", "fix", "rerun"]
    assert (fields["expected"], fields["actual"]) == ("[14, 16]", "[8, 10, 12, 14, 16]")


@pytest.mark.slow
def test_workers_give_the_same_report(tmp_path):
    reports = [run_report("broken:Raises", tmp_path, "--select", "state.*", "-n", n)[1] for n in (1, 2)]
    alone, together = (
        [(key, each["outcome"], each["message"]) for key, each in report.items()] for report in reports
    )
    assert alone == together
    assert {outcome for _, outcome, _ in alone} == {"pass", "error", "unsupported"}


@pytest.mark.slow
def test_only_the_workers_load_the_backend(tmp_path):
    source = "print(file=open('imports', 'a'))\nfrom plain import PlainBackend"
    (tmp_path / "mine.py").write_text(source)
    run = partial(trainconform, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(TESTS)})
    done = run("run", "mine:PlainBackend", *ONE, "--select", "state.buffers", "-n", 2)
    assert done.returncode == 0 and done.stdout.splitlines()[0].endswith("on cpu: 2 clauses"), done.stderr
    assert (tmp_path / "imports").read_text() == "\n\n"
    done = run("run", "mine:Absent", "-n", 2)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "trainconform: module 'mine' has no 'Absent'.\n"


@pytest.mark.slow
def test_the_users_pytest_set_up_has_no_effect(tmp_path):
    (tmp_path / "conftest.py").write_text("raise SystemExit('conftest was read')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    environment = os.environ | {"PYTEST_ADDOPTS": "-k nothing", "PYTEST_PLUGINS": "absent"}
    done = trainconform("run", "reference", "--select", "state.*", "-n", 2, cwd=tmp_path, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["conftest.py", "pytest.ini"]


def test_installing_registers_no_pytest_plugin():
    assert {point.group for point in distribution("trainconform").entry_points} == {"console_scripts"}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("send", "number"),
    [
        (os.killpg, signal.SIGINT),
        (os.kill, signal.SIGINT),
        (os.kill, signal.SIGTERM),
        (os.kill, signal.SIGKILL),
    ],
)
def test_ending_the_command_ends_all_children(send, number, workers, tmp_path):
    pids, scratch, report = tmp_path / "pids", tmp_path / "scratch", tmp_path / "report.json"
    scratch.mkdir()
    report.write_text('"the last run"')
    arguments = [
        "run",
        "broken:HangsWithDescendants",
        "--select",
        "state.wrapper-*",
        f"-n{workers}",
        f"--json={report}",
    ]
    with subprocess.Popen(
        COMMAND + arguments,
        cwd=TESTS,
        env=os.environ | {"PIDS": str(pids), "TMPDIR": str(scratch)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        assert wait_until(pids.exists, 60)
        send(command.pid, number)
        _, complaints = command.communicate(timeout=60)
    assert wait_until(lambda: not still_running(pids), 60)
    assert json.loads(report.read_text()) == "the last run"
    if number != signal.SIGKILL:
        assert (command.returncode, complaints) == (130, "trainconform: interrupted; no report was written\n")
        assert wait_until(lambda: not list(scratch.iterdir()), 60)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.killpg, signal.SIGHUP)]
)
def test_an_interrupted_run_reports_the_finished_clauses(send, number, workers, tmp_path):
    pids, finished, hung = tmp_path / "pids", "snapshot.keeps-all", "state.wrapper-round-trip"
    outputs = {kind: tmp_path / f"report.{kind}" for kind in ("json", "junit", "html")}
    arguments = ["run", "broken:HangsWithDescendants", "--select", finished, "--select", hung, f"-n{workers}"]
    with subprocess.Popen(
        COMMAND + arguments + [f"--{kind}={path}" for kind, path in outputs.items()],
        cwd=TESTS,
        env=os.environ | {"PIDS": str(pids), "PYTHONUNBUFFERED": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in (signal.SIGINT, signal.SIGHUP)],
    ) as command:
        assert any(finished in line for line in command.stdout)
        assert wait_until(pids.exists, 60)
        send(command.pid, number)
        printed, _ = command.communicate(timeout=60)
    assert command.returncode == 130
    assert "The run was interrupted" in printed
    results = json.loads(outputs["json"].read_text())["results"]
    assert {each["clause"]: each["outcome"] for each in results} == {finished: "pass", hung: "not-run"}
    assert all("interrupted" in path.read_text() for path in outputs.values())
    assert wait_until(lambda: not still_running(pids), 60)
