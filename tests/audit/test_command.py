import json
import os
import shlex
import signal
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from auditing import audited, job, only, run_audit
from trainconform.cli import main
from trainconform.harness.waiting import wait_until
from trainconform.report.json_report import read_report
from verdicts import COMMAND, TESTS, needs_strace, still_running, trainconform


def python(code, *arguments):
    return [sys.executable, "-c", f"import os, sys, time; out = sys.argv[1]\n{code}", "{out}", *arguments]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-- true {latest}", "belongs in --resume-args"),
        ("--resume-args {out}/last -- true", "has {out}, but the command does not"),
        ("--saves 1 -- true {out}", "--saves must be 2 or more"),
        ("--allow-write / -- true {out}", "would expose the current folder"),
        ("--result f", "there is no command"),
        ("--result f -- 'python train.py {out}'", "leave out the quotes"),
        ("--result f -- no-such-program {out}", "'no-such-program' was not found"),
        ("--result ../f -- true {out}", "names files inside {out}"),
        ("--result f --rtol nan -- true {out}", "--rtol must be a number"),
        ("--result f --grace -1 -- true {out}", "--grace must be"),
        ("--result f --timeout 0 -- true {out}", "--timeout must be"),
        ('--result f --resume-args "\'" -- true {out}', "cannot split --resume-args"),
        ("--result f --select audit.resume -- true {out}", "Did you mean 'audit.resumes'"),
        ("--result f --select loader -- true {out}", "belong to `trainconform run`"),
        ("--result f --level paddle -- true {out}", "has the level paddle"),
        ("--result f --json no/folder.json -- true {out}", "its folder does not exist"),
    ],
)
def test_wrong_usage(capsys, arguments, words):
    assert main(["audit", *shlex.split(arguments)]) == 2
    assert words in capsys.readouterr().err


def test_the_other_commands_know_its_clauses(capsys):
    assert main(["list", "--select", "audit"]) == main(["explain", "audit.synced"]) == 0
    assert "trainconform audit --select audit.synced" in capsys.readouterr().out
    assert main(["run", "reference", "--select", "audit.*"]) == 2
    assert "belong to `trainconform audit`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("sys.exit(3)", "exited with status 3 in an uninterrupted run"),
        ("time.sleep(600)", "had not ended after 3 s"),
        (
            "open(out + '/model.bin', 'w')",
            "no result: nothing in {out} matches --result final*. The command left model.bin",
        ),
        ("open(out + '/final', 'w')", "no checkpoint: nothing in {out} was saved more than once"),
    ],
)
def test_a_command_that_cannot_be_audited(tmp_path, code, words):
    done = run_audit(tmp_path, python(f"print('last words')\n{code}"), "--timeout", "3")
    assert done.returncode == 2
    assert words in done.stderr
    assert done.stderr.endswith("  last words\n")
    assert not any((tmp_path / "scratch").iterdir())


@needs_strace
def test_checkpoints_outside_the_scratch_folder_are_named_and_left(tmp_path):
    done = run_audit(tmp_path, python("open(out + '/final', 'w'); open('ckpt.bin', 'w').write('mine')"))
    assert f"the command wrote {tmp_path / 'ckpt.bin'}" in done.stderr
    assert (tmp_path / "ckpt.bin").read_text() == "mine"


def test_arguments_reach_the_command_as_given(tmp_path):
    words = ["a b", "$HOME;*", "--json", "--", "{other}", "", "--resume-args"]
    run_audit(tmp_path, python("import json; json.dump(sys.argv[2:], open('seen', 'w'))", *words))
    assert json.loads((tmp_path / "seen").read_text()) == words


@pytest.mark.slow
def test_links_to_the_users_files_are_never_followed(tmp_path):
    precious = tmp_path / "data" / "precious"
    precious.parent.mkdir()
    precious.write_text("data")
    before = [(each.st_mode, each.st_mtime_ns) for each in map(os.stat, (precious, precious.parent))]
    links = 'ln -sfn "$PWD/data" "$0/data"; ln -f data/precious "$0/hard"; exec "$@"'
    audited(tmp_path, ["sh", "-c", links, "{out}", *job("numpy")], *only("write-error", "damaged-newest"))
    assert precious.read_text() == "data"
    assert [(each.st_mode, each.st_mtime_ns) for each in map(os.stat, (precious, precious.parent))] == before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_stopped_audit(tmp_path, how):
    (scratch := tmp_path / "scratch").mkdir()
    code = "os.fork() or os.setsid(); print(os.getpid(), file=open('pids', 'a')); time.sleep(600)"
    command, pids = [*COMMAND, "audit", "--result", "f", "--", *python(code)], tmp_path / "pids"
    with subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}) as audit:
        assert wait_until(lambda: pids.exists() and len(pids.read_text().split()) == 2)
        audit.send_signal(how)
    assert wait_until(lambda: not still_running(pids) and not any(scratch.iterdir()))


@pytest.mark.slow
def test_reports_and_kept_folders(tmp_path):
    options = ["--keep", "--html", "page.html", "--junit", "junit.xml", *only("kill-during-save")]
    result = audited(tmp_path, job("numpy", "--fault", "in-place"), *options)["kill-during-save"]
    kept = Path(result["notes"][0].removeprefix("its folders are kept in "))
    assert (kept / "before" / "out" / "checkpoint").stat().st_size == 0
    assert "Traceback" in (kept / "output.txt").read_text()
    assert trainconform("report", "report.json", "--html", "again.html", cwd=tmp_path).returncode == 0
    for name in ("page.html", "again.html"):
        assert "<b>unsafe</b> <code>create out/checkpoint" in (tmp_path / name).read_text()
    assert "UNSAFE create out/checkpoint" in (tmp_path / "junit.xml").read_text()
    again = trainconform(*shlex.split(result["rerun"])[1:], cwd=tmp_path)
    assert again.returncode == 1


def test_a_stored_report_opens_whole():
    path = TESTS / "suite" / "samples" / "report-1-audit.json"
    for found, stored in zip(read_report(path).results, json.loads(path.read_text())["results"], strict=True):
        assert stored.items() <= asdict(found).items()
