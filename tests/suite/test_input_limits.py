"""What is too large, or never ends, is refused with status 2."""

import os
from pathlib import Path

import pytest

from trainconform.cli import main
from verdicts import TESTS

REPORT = TESTS / "suite" / "samples" / "report-1.json"


def sparse(path):
    with path.open("wb") as file:
        file.truncate(4 << 30)
    return path, "larger than the limit of"


def endless(path):
    return Path("/dev/zero"), "larger than the limit of"


def unwritten_pipe(path):
    os.mkfifo(path)
    return path, "it is a pipe, and nothing was written"


def folder(path):
    return path.parent, "Is a directory"


@pytest.mark.parametrize("make", [sparse, endless, unwritten_pipe, folder])
def test_it_is_refused_by_name(make, tmp_path, capsys):
    path, words = make(tmp_path / "input")
    for command in (
        ["run", "reference", "--known", path],
        ["diff", REPORT, path],
        ["report", path, "--html", tmp_path / "page.html"],
    ):
        assert main(list(map(str, command))) == 2
        message = capsys.readouterr().err
        assert words in message and str(path) in message


def test_workers_cannot_share_a_pipe(tmp_path, capsys):
    path, _ = unwritten_pipe(tmp_path / "known")
    assert main(["run", "reference", "-n", "2", "--known", str(path)]) == 2
    assert "cannot be a pipe" in capsys.readouterr().err


def test_a_report_may_come_through_a_pipe():
    reader, writer = os.pipe()
    with os.fdopen(reader):
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(REPORT.read_bytes())
        assert main(["diff", str(REPORT), f"/dev/fd/{reader}"]) == 0
