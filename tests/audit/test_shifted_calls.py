"""strace fails a call by its number, and a pool of threads may give that number to another save's call."""

import sys

from auditing import audited, only
from verdicts import needs_strace

# Sound. Where strace is to fail a write, it makes one more at its start, so each later one moves up.
JOB = """
import os, sys
from pathlib import Path

out = Path(sys.argv[1])
tracer = Path("/proc/self/status").read_text().split("TracerPid:")[1].split()[0]
options = Path(f"/proc/{tracer}/cmdline").read_text().split("\\0") if tracer != "0" else []
if any(each.startswith("inject=write:") for each in options):
    Path(sys.argv[2]).write_text("shifted")
step = int((out / "checkpoint").read_text()) if (out / "checkpoint").exists() else 0
while step < 5:
    step += 1
    (out / "draft").write_text(str(step))
    (out / "draft").replace(out / "checkpoint")
(out / "final").write_text(str(step))
"""


@needs_strace
def test_a_failure_that_lands_in_an_earlier_save_is_not_held_against_the_job(tmp_path):
    command = [sys.executable, "-I", "-S", "-c", JOB, "{out}", tmp_path / "mark"]
    result = audited(tmp_path, command, *only("write-error"))["write-error"]
    assert (tmp_path / "mark").exists()
    assert result["outcome"] == "pass", result["message"]
