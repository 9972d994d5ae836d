"""Each rerun command that a report prints, pasted into a shell, gives that clause's result again."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from auditing import JOBS
from trainconform.report.text import printable
from trainconform.settings import Settings
from trainconform.shell import command_line
from verdicts import in_a_shell, needs_strace, trainconform

REPORTS = ["--json=out.json", "--html=out.html", "--markdown=out.md", "--junit=out.xml"]
KNOWN = """format = 2
[[deviation]]
clause = "resume.data-order"
scenario = "*SIGKILL after step 5,*"
versions = "*"
reason = "Only the first stop is excused."
"""


def check_reruns(folder, verb, *arguments, elsewhere=None):
    """Returns the violations."""
    done = trainconform(verb, *REPORTS, *arguments, cwd=folder, env=in_a_shell())
    assert done.returncode == 1, done.stdout + done.stderr
    results = json.loads((folder / "out.json").read_text())["results"]
    violations = [each for each in results if each["outcome"] == "violation"]
    junit = "\n".join(ElementTree.parse(folder / "out.xml").getroot().itertext())
    printed = [re.findall(r"^  rerun +(.*)", text, re.MULTILINE) for text in (done.stdout, junit)]
    printed.append(map(html.unescape, re.findall(r"<pre>(.*?)</pre>", (folder / "out.html").read_text())))
    printed.append(token.content.strip() for token in MarkdownIt().parse((folder / "out.md").read_text()))
    for commands in printed:
        assert {each["rerun"] for each in violations} <= set(commands)
    if elsewhere:
        folder = folder.rename(elsewhere)
    for result in results:
        command = result["rerun"].replace(f" {verb} ", f" {verb} --json=again.json ", 1)
        again = subprocess.run(
            ["bash", "-c", command], cwd=folder, env=in_a_shell(), capture_output=True, text=True
        )
        assert again.returncode == (result in violations), again.stdout + again.stderr
        (found,) = json.loads((folder / "again.json").read_text())["results"]
        for name in ("clause", "outcome", "scenario", "subject", "rerun"):
            assert found[name] == result[name]
    return violations


@pytest.mark.slow
def test_a_runs_commands_work_in_a_colleagues_folder(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (known := folder / "-it's $known.toml").write_text(KNOWN)
    selection = ["--select", "resume.data-order", "--select", "snapshot.keeps-all"]
    arguments = ["faulty:RestartsTheEpoch", *selection, "--known", known, "--patience", "33.5"]
    (violation,) = check_reruns(folder, "run", *arguments, elsewhere=tmp_path / "theirs")
    assert "SIGKILL after step 6" in violation["scenario"]
    assert "--patience 33.5" in violation["rerun"]


@pytest.mark.slow
@needs_strace
def test_an_audits_commands_keep_its_quoting_and_override_pyproject_again(tmp_path):
    shutil.copy(JOBS / "plain_job.py", tmp_path / "my job's.py")
    (tmp_path / "pyproject.toml").write_text(
        '[tool.trainconform.audit]\nlevel = "strict"\nrtol = 1e9\nn = 2\n'
    )
    script = 'if True:\n\timport runpy\n\trunpy.run_path("my job\'s.py")'
    options = [
        "--level=core",
        "--select=audit.exact-resume",
        "--rtol=0",
        "-n1",
        "--resume-args=--resume {latest}",
    ]
    command = [sys.executable, "-c", script, "--fault", "forgets-momentum"]
    (violation,) = check_reruns(tmp_path, "audit", *options, "--", *command)
    assert " -n 1 " in violation["rerun"]


def test_a_pipe_of_known_deviations_is_not_named_again(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for pipe in (tmp_path / "pipe", "/dev/stdin"):
        assert "--known" not in Settings.checked("reference", known=pipe).rerun_command("tensor.fill")


WORDS = st.lists(
    st.binary(max_size=8).map(os.fsdecode) | st.text("'\"\\$\n\té a!`{}*"), min_size=1, max_size=20
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(WORDS.map(lambda words: [word.replace("\0", "") for word in words]))
def test_any_words_come_back_from_a_shell(words):
    line = command_line(words)
    assert [printable(line)] == line.splitlines()
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    assert echoed.split(b"\0")[:-1] == list(map(os.fsencode, words))
