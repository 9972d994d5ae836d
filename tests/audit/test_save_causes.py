"""A fault in saving is traced to its file operation and its line, and gets a fix that fits."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from auditing import JOBS, audited, job, only
from trainconform.audit.inject.stacks import Frame, parse
from trainconform.audit.judge.saving.defects import Flaw
from trainconform.audit.judge.saving.fixes import fix_for
from trainconform.audit.judge.saving.origins import Framework, Origin
from trainconform.audit.judge.saving.store_fixes import store_fix
from verdicts import needs_strace, trainconform

KILL, WRITE = "kill-during-save", "write-error"
# The flaw, the clause, words of the cause, and words of the fix.
CAUSES = [
    ("in_place", KILL, "`create out/last` overwrites the file in place", "temporary name"),
    ("in_place", WRITE, "the job stops with an error, but `create out/last`", "temporary name"),
    ("in_place", "synced", "before the new checkpoint is complete", "temporary name"),
    ("in_a_thread", KILL, "`create out/last` overwrites the file in place", "temporary name"),
    ("numbered", KILL, "`create out/step-3` writes the file under its final name", "temporary name"),
    ("numbered", WRITE, "so the restart finds it unfinished", "temporary name"),
    ("moves", KILL, "moved in from another filesystem ($TMPDIR)", "the checkpoint's own folder"),
    ("dangles", KILL, "out/last points to a file that was just deleted", "only then delete"),
    ("stale_pointer", KILL, "out/last points to a file that was just deleted", "only then delete"),
    ("links_first", KILL, "points out/last to out/step-3, which does not exist yet", "Finish the new"),
    ("relinks", KILL, "`delete out/last` leaves no link", "os.replace(temporary, link)"),
    ("renames_open_file", KILL, "comes before the last write to out/last", "Flush and fsync"),
    ("renames_anyway", WRITE, "to out/last` still runs after `write out/draft` has failed", "`finally`"),
    ("swallows", WRITE, "failed, and the error is caught and ignored\n", "Let the error end the job"),
    ("unchecked_future", WRITE, "stays in the thread or process that saves", "future.result()"),
    ("unsynced", "synced", "before the new checkpoint is synced", "os.fsync(file.fileno())"),
    ("unsynced_folder", "synced", "before the new checkpoint's name is synced", "os.open(folder"),
    ("unverified", "damaged-newest", "reads the damaged out/last", "Save a checksum"),
]


def guilty_line(flaw):
    lines = (JOBS / "flawed_saves_job.py").read_text().splitlines()
    [number] = [at for at, line in enumerate(lines, 1) if flaw in line.partition("  # ")[2].split(", ")]
    return f"flawed_saves_job.py:{number}"


@pytest.mark.slow
@needs_strace
@pytest.mark.parametrize(("flaw", "clause", "cause", "fix"), CAUSES)
def test_the_cause_the_line_and_the_fix(tmp_path, flaw, clause, cause, fix):
    result = audited(tmp_path, job("flawed_saves", flaw), *only(clause))[clause]
    assert cause in result["cause"]
    assert result["cause"].endswith(guilty_line(flaw))
    assert fix in result["fix"]
    assert ("Let the error end the job" in result["fix"]) == ("ignored" in result["cause"])


@pytest.mark.slow
@needs_strace
def test_the_line_is_found_when_the_output_is_redirected(tmp_path):
    command = ["sh", "-c", f"{shlex.join(map(str, job('flawed_saves', 'in_place')))} >/dev/null 2>&1"]
    assert audited(tmp_path, command, *only(KILL))[KILL]["cause"].endswith(guilty_line("in_place"))


@pytest.mark.slow
@needs_strace
def test_a_line_in_the_private_copy_is_shown_as_the_users_own(tmp_path):
    (project := tmp_path / "project").mkdir()
    shutil.copy(JOBS / "flawed_saves_job.py", project)
    command = [sys.executable, "flawed_saves_job.py", ".", "in_place"]
    done = trainconform("audit", *only(KILL), "--", *command, cwd=project)
    assert f" at {guilty_line('in_place')}\n" in done.stdout


@pytest.mark.slow
@needs_strace
def test_an_operation_of_another_program_has_no_line(tmp_path):
    result = audited(tmp_path, job("flawed_saves", "through_cp"), *only(KILL))[KILL]
    assert "overwrites the file in place" in result["cause"]
    assert ".py" not in result["cause"]


@pytest.mark.slow
def test_without_strace_the_cause_has_no_line(tmp_path):
    result = audited(tmp_path, job("flawed_saves", "relinks"), *only(KILL), path=tmp_path)[KILL]
    assert result["cause"] == "`delete out/last` leaves no link until the new one is made"
    assert "If a framework does this for you" in result["fix"]


HEADING = b"Stack (most recent call first):\n"
LINE = b'  File "/home/zo\\xeb/\\u8a13.py", line 7 in save\n'


def test_a_stack_is_read_with_its_escapes():
    assert parse(HEADING + LINE + b"  ...\n") == [Frame("/home/zoë/訓.py", 7, "save")]


@pytest.mark.parametrize("dump", [b"", LINE, 2 * (HEADING + LINE), HEADING + LINE[:12] + LINE])
def test_a_stack_that_two_threads_wrote_is_dropped(dump):
    assert parse(dump) == []


def origin(*places):
    """Innermost first. A relative file is installed, and `./` is the user's folder."""
    frames = []
    for line, place in enumerate(places, 1):
        file, _, function = place.partition(":")
        folder = Path.cwd() if file.startswith("./") else Path("/env/lib/python3.12/site-packages")
        frames.append(Frame(str(folder / file), line, function))
    return Origin.of(frames)


def test_an_origin_names_the_library_the_framework_and_the_script():
    found = origin(
        "/env/lib/python3.12/shutil.py",
        "fsspec/local.py",
        "fsspec/transaction.py",
        "lightning/fabric/io.py",
        "lightning/pytorch/trainer.py",
        "./train.py",
        "./main.py",
    )
    assert str(found) == "fsspec/local.py:2, called from lightning/fabric/io.py:4, called from train.py:6"


@pytest.mark.parametrize(
    ("places", "framework"),
    [
        (["pytorch_lightning/callbacks/model_checkpoint.py", "./train.py"], Framework.LIGHTNING),
        (["./callback.py", "lightning/pytorch/trainer.py", "./train.py"], None),
        (["accelerate/checkpointing.py", "transformers/trainer.py", "./train.py"], Framework.TRAINER),
        (["torch/serialization.py", "/clone/src/transformers/trainer.py", "./train.py"], Framework.TRAINER),
        (["transformers/modeling_utils.py:save_pretrained", "./train.py"], None),
        (["accelerate/accelerator.py:save_state", "./train.py"], Framework.ACCELERATE),
        (["torch/serialization.py", "accelerate/accelerator.py:save", "./train.py"], None),
    ],
)
def test_a_save_belongs_to_the_code_that_the_script_called(places, framework):
    assert origin(*places).framework == framework


def test_a_library_that_may_control_the_save_is_named():
    assert "keras makes this operation" in fix_for(Flaw.FINAL_NAME, origin("keras/saving.py", "./train.py"))
    assert "makes this" not in fix_for(Flaw.FINAL_NAME, origin("torch/serialization.py", "./train.py"))


def test_lightnings_sharded_strategies_are_not_told_to_use_the_plugin():
    sharded = origin(
        "lightning/pytorch/strategies/fsdp.py", "lightning/pytorch/callbacks/model_checkpoint.py"
    )
    assert "SafeCheckpointIO" not in fix_for(Flaw.FINAL_NAME, sharded)


@pytest.mark.parametrize("flaw", Flaw)
@pytest.mark.parametrize(
    "place",
    [
        "./train.py",
        "lightning/fabric/plugins/io/torch_io.py",
        "transformers/trainer.py",
        "accelerate/checkpointing.py",
    ],
)
def test_each_fix_is_short_and_names_only_files_that_exist(flaw, place):
    fix = fix_for(flaw, origin(place, "./train.py"))
    if flaw in (Flaw.ONE_PAGE, Flaw.ERROR_AS_ABSENT):
        fix = store_fix("audit.resumes", flaw, fix)
    assert 0 < len(fix.splitlines()) <= 12
    assert max(map(len, fix.splitlines())) <= 80
    for name in re.findall(r"(?:docs|examples)/\S+\.(?:md|py)", fix):
        assert (JOBS.parents[2] / name).exists()
