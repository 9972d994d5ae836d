import re
import shutil
import sys

import pytest

from auditing import EXAMPLES, NO_LOG, audited, only
from verdicts import needs_strace, other_than

pytestmark = needs_strace
KILL, WRITE, DAMAGED = "kill-during-save", "write-error", "damaged-newest"


def example(name):
    return [sys.executable, EXAMPLES / name, "{out}"]


def edited(tmp_path, name, *changes):
    """The command for a copy of the example, with each (old, new) replaced."""
    text = (EXAMPLES / name).read_text()
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    shutil.copy(EXAMPLES / "safe_folders.py", tmp_path)
    (tmp_path / name).write_text(text)
    return [sys.executable, tmp_path / name, "{out}"]


def assert_blames(result, words, library, name, call):
    """The cause has the words, a line of the library, and the script's line that has the call."""
    assert words in result["cause"]
    assert library in result["cause"]
    line = int(re.search(rf"{name}:(\d+)$", result["cause"])[1])
    assert call in (EXAMPLES / name).read_text().splitlines()[line - 1]


def assert_applied(result, name):
    """Each line of code in the fix is in the fixed script, if perhaps among other arguments."""
    script = (EXAMPLES / name).read_text()
    code = [line.strip() for line in result["fix"].splitlines() if line.startswith("    ")]
    assert code
    for line in code:
        assert all(word in script for word in re.findall(r"\w+", line)), line


@pytest.mark.torch
def test_the_typical_pytorch_script(tmp_path):
    results = audited(tmp_path, example("before.py"))
    passes = dict.fromkeys(["repeatable", "resumes", "keeps-checkpoints"], "pass")
    assert other_than("violation", results) == NO_LOG | passes | {"sync-error": "unsupported"}
    assert "PyTorch's global generator has another state" in results["exact-resume"]["cause"]
    for clause in (KILL, WRITE):
        assert_blames(results[clause], "in place", "torch/serialization.py", "before.py", "torch.save(")
        assert "torch.save(state, file)" in results[clause]["fix"]
    assert_blames(results[DAMAGED], "no check", "torch/serialization.py", "before.py", "torch.load(")
    assert "testzip()" in results[DAMAGED]["fix"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("after.py", marks=pytest.mark.torch),
        pytest.param("lightning_after.py", marks=pytest.mark.heavy_audit),
        pytest.param("trainer_after.py", marks=pytest.mark.heavy_audit),
        pytest.param("accelerate_after.py", marks=pytest.mark.heavy_audit),
    ],
)
def test_the_fixed_script_is_clean(tmp_path, name):
    assert other_than("pass", audited(tmp_path, example(name))) == NO_LOG


@pytest.mark.heavy_audit
def test_the_typical_lightning_script(tmp_path):
    results = audited(tmp_path, example(name := "lightning_before.py"))
    assert "on_save_checkpoint" in results["exact-resume"]["fix"]
    words = "last.ckpt points to a file that was just deleted"
    assert_blames(results[KILL], words, "lightning/fabric", name, "trainer.fit(")
    for clause in (KILL, WRITE, DAMAGED, "synced", "power-cut"):
        assert_applied(results[clause], "lightning_after.py")


ONE_FILE = '"last", enable_version_counter=False'


@pytest.mark.heavy_audit
def test_lightning_copies_from_tmpdir_until_it_has_the_plugin(tmp_path):
    command = edited(tmp_path, name := "lightning_before.py", ('save_last="link"', "save_last=True"))
    result = audited(tmp_path, command, *only(KILL))[KILL]
    assert_blames(result, "moved in from another filesystem", "fsspec/", name, "trainer.fit(")
    assert "SafeCheckpointIO" in result["fix"]
    assert "rename" not in result["fix"]

    command = edited(tmp_path, "lightning_after.py", (ONE_FILE, "save_last=True"))
    assert other_than("pass", audited(tmp_path, command, *only(KILL, WRITE, "synced"))) == {}


@pytest.mark.heavy_audit
def test_lightnings_link_stays_on_the_best_until_the_best_is_saved_apart(tmp_path):
    command = edited(
        tmp_path, "lightning_before.py", ('save_last="link"', 'save_last="link", monitor="step"')
    )
    result = audited(tmp_path, command, *only("resumes"))["resumes"]
    assert "with no new checkpoint behind it" in result["cause"]
    assert "a second ModelCheckpoint" in result["fix"]

    both = '[ModelCheckpoint(folder, monitor="step"), last]'
    command = edited(tmp_path, "lightning_after.py", ("[last]", both))
    assert other_than("pass", audited(tmp_path, command, *only("resumes", "exact-resume", KILL))) == {}


@pytest.mark.heavy_audit
@pytest.mark.parametrize(
    ("stack", "library", "call"),
    [
        ("trainer", "transformers/trainer.py", "trainer.train("),
        ("accelerate", "accelerate/accelerator.py", "save_state("),
    ],
)
def test_a_typical_script_that_saves_folders(tmp_path, stack, library, call):
    results = audited(tmp_path, example(name := f"{stack}_before.py"))
    assert results["exact-resume"]["outcome"] == "pass"
    assert_blames(results[KILL], "its final name while it is empty", library, name, call)
    for clause in (KILL, WRITE, DAMAGED, "synced", "power-cut"):
        assert_applied(results[clause], f"{stack}_after.py")


@pytest.mark.heavy_audit
def test_it_is_not_enough_that_the_trainers_last_file_exists(tmp_path):
    finished = "(str(each.parent) for each in Path(out).glob('*/trainer_state.json'))"
    newest = f"max({finished}, key=lambda name: int(name.rpartition('-')[2]), default=None)"
    changes = ("get_last_checkpoint(out)", newest), ("import sys", "import sys; from pathlib import Path")
    result = audited(tmp_path, edited(tmp_path, "trainer_before.py", *changes), *only(KILL))[KILL]
    assert "trainer_state.json` writes the file under its final name" in result["cause"]
    assert_applied(result, "trainer_after.py")
