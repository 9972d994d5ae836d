"""Without {out}, the command runs in a copy of the current folder, and the user's files stay as they are."""

import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from auditing import JOBS, audited, only, run_audit, set_up
from verdicts import needs_strace, other_than

pytestmark = [pytest.mark.slow, needs_strace]
TRAIN = [sys.executable, "train.py"]
BIG = bytes(range(256)) * 4096
EXACT = only("repeatable", "resumes", "exact-resume")


@pytest.fixture
def project(tmp_path):
    """A user's folder. Nothing in it or beside it may have changed when the test ends."""
    (folder := tmp_path / "home" / "my project").mkdir(parents=True)
    shutil.copy(JOBS / "plain_job.py", folder / "train.py")
    return folder


def snapshot(folder):
    paths = [folder, *folder.rglob("*")]
    return {
        path: (path.lstat()[:4], path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in paths
    }


def untouched(project, audit, *arguments, **keywords):
    before = snapshot(project.parent)
    found = audit(project.parents[1], *arguments, result=None, cwd=project, **keywords)
    assert snapshot(project.parent) == before
    return found


def python(code):
    return [sys.executable, "-c", f"import os, shutil, pathlib\n{code}"]


@pytest.mark.parametrize("style", ["one-file", "numbered"])
@pytest.mark.parametrize("epochs", [2, 4, 9])
def test_a_real_runs_checkpoints_are_neither_resumed_from_nor_changed(tmp_path, project, style, epochs):
    command = [*TRAIN, "--style", style, "--folder", "out", "--resume-if-any"]
    subprocess.run([*command, "--epochs", str(epochs)], cwd=project, check=True)
    assert other_than("pass", untouched(project, audited, command, *EXACT)) == {}
    assert "the last of 4 saves" in set_up(tmp_path)
    assert "without these outputs of earlier runs: out/" in set_up(tmp_path)


def test_large_checkpoints_in_a_crowded_folder_are_not_changed(tmp_path, project):
    (project / "out").mkdir()
    for number in range(300):
        (project / "out" / f"note{number}").write_text("kept")
    (project / "out" / "last.npz").write_bytes(BIG)
    command = [*TRAIN, "--folder", project / "out", "--fault", "in-place"]
    results = untouched(project, audited, command, "--resume-args", "--resume {latest}", "--level", "core")
    assert results["exact-resume"]["outcome"] == "pass"
    assert results["kill-during-save"]["outcome"] == "violation"


def test_a_finished_run_in_a_crowded_folder_is_hidden(tmp_path, project):
    command = [*TRAIN, "--style", "numbered", "--folder", "out", "--resume-if-any"]
    subprocess.run([*command, "--epochs", "250"], cwd=project, check=True)
    assert other_than("pass", untouched(project, audited, command, *EXACT)) == {}


def test_an_absolute_path_through_the_shells_link_leads_into_the_copy(tmp_path, project):
    (link := tmp_path / "link").symlink_to(project)
    command = [*TRAIN, "--resume-if-any", f"--folder={link}/out"]
    assert other_than("pass", untouched(project, audited, command, *EXACT, env={"PWD": str(link)})) == {}


def test_a_checkpoint_in_shared_memory_is_named_and_removed(project):
    path = Path(f"/dev/shm/checkpoint-{os.getpid()}")
    assert f"the command wrote {path}" in untouched(project, run_audit, python(f"open('{path}', 'w')")).stderr
    assert not path.exists()


def test_data_is_read_where_it_is(project):
    (project / "images").mkdir()
    for number in range(300):
        (project / "images" / f"{number}.png").write_bytes(b"pixels")
    (project / "tokens.bin").write_bytes(BIG)
    (project.parent / "shared.bin").write_bytes(b"beside the project")
    (project / "linked").symlink_to("../shared.bin")
    names = ["images/7.png", "tokens.bin", "../shared.bin", "linked"]
    done = untouched(project, run_audit, python(f"for name in {names}: print(os.path.realpath(name))"))
    assert [line.strip() for line in done.stderr.splitlines()[-4:]] == [
        str((project / name).resolve()) for name in names
    ]


@pytest.mark.parametrize(
    "code",
    [
        "open(BIG, 'w')",
        "open(BIG, 'a').write('more')",
        "assert open(BIG, 'r+b').read(3) == bytes([0, 1, 2])",
        "os.truncate(BIG, 5)",
        "os.chmod(BIG, 0)",
        "os.utime(BIG, (0, 0))",
        "os.remove(BIG)",
        "open('new', 'w'); os.replace('new', BIG)",
        "os.remove('crowded/7')",
        "open('crowded/new', 'w')",
        "os.mkdir('crowded/new')",
        "open('last', 'w')",
        "shutil.rmtree('data')",
        "os.rename('data', 'old'); open('old/new', 'w')",
    ],
)
def test_any_change_reaches_only_the_copy(project, code):
    for name in ("data", "crowded"):
        (project / name).mkdir()
    for number in range(300):
        (project / "crowded" / str(number)).touch()
    (project / "data" / "big").write_bytes(BIG)
    (project / "last").symlink_to(project / "data" / "big")
    done = untouched(project, run_audit, python(f"BIG = 'data/big'\n{code}"))
    assert "no checkpoint" in done.stderr or "FileNotFoundError" in done.stderr


@pytest.mark.parametrize(
    ("code", "where"),
    [
        ("open(HOME + '/real/last.pt', 'w')", "real/last.pt"),
        ("open(HOME + '/real/next.pt', 'w')", "real/next.pt"),
        ("os.open(HOME + '/real/last.pt', os.O_RDWR | os.O_NOFOLLOW | os.O_TRUNC)", "real/last.pt"),
        ("os.remove(HOME + '/real/last.pt')", "real/last.pt"),
        ("shutil.rmtree(HOME + '/real')", "real/last.pt"),
        ("open('draft', 'w'); shutil.move('draft', HOME + '/real/last.pt')", "real/last.pt"),
        ("os.link(HOME + '/real/last.pt', 'hard'); open('hard', 'w')", "real/last.pt"),
        ("os.chdir(HOME + '/real'); open('last.pt', 'w')", "real/last.pt"),
        ("open('volume/last.pt', 'w')", "real/last.pt"),
        ("open('../real/last.pt', 'w')", "real/last.pt"),
        ("os.mkdir('../checkpoints')", "checkpoints"),
        ("open(HOME + '/my project/train.py', 'w')", "my project/train.py"),
        ("open(HOME + '/.cache/job/last.pt', 'w')", ".cache/job/last.pt"),
        ("os.system('echo >' + HOME + '/real/last.pt')", "real/last.pt"),
    ],
)
def test_it_is_stopped_before_it_writes_elsewhere(project, code, where):
    home = project.parent
    for folder in (home / "real", home / ".cache" / "job"):
        folder.mkdir(parents=True)
        (folder / "last.pt").write_text("weeks of training")
    (project / "volume").symlink_to(home / "real")
    done = untouched(
        project, run_audit, python(f"HOME = os.environ['HOME']\n{code}"), env={"HOME": str(home)}
    )
    assert done.returncode == 2
    assert f"stopped before it wrote to {home / where}," in done.stderr


def test_a_warm_restart_is_stopped_too(project):
    (real := project.parent / "real.txt").write_text("mine")
    with (project / "train.py").open("a") as script:
        script.write(f"if start:\n    open({str(real)!r}, 'w')\n")
    done = untouched(project, run_audit, [*TRAIN, "--resume-if-any"])
    assert f"stopped before it wrote to {real}," in done.stderr


def test_caches_streams_and_allowed_folders_may_be_written(tmp_path, project):
    home, logs = tmp_path / "another home", tmp_path / "logs"
    home.mkdir()
    code = (
        "import multiprocessing, tempfile; multiprocessing.Lock()\n"
        "tempfile.TemporaryDirectory(dir='/tmp').cleanup()\n"
        "for name in ('/dev/null', '/dev/stdout'): open(name, 'w')\n"
        f"for name in ({str(home / '.cache/huggingface/hub')!r}, {str(logs)!r}):\n"
        "    os.makedirs(name, exist_ok=True)"
    )
    variables = {"HOME": str(home), "XDG_CACHE_HOME": ""}
    done = untouched(project, run_audit, python(code), "--allow-write", logs, env=variables)
    assert "no checkpoint" in done.stderr
    assert logs.exists()


def test_shared_memory_that_a_library_makes_as_it_is_imported_is_its_own(tmp_path, project):
    (packages := tmp_path / "site-packages").mkdir()
    prefix = f"/dev/shm/{os.getpid()}-library-"
    (packages / "library.py").write_text(f"import os; name = f'{prefix}{{os.getpid()}}'; open(name, 'w')")
    text = (project / "train.py").read_text()
    (project / "train.py").write_text(f"import library\nopen(library.name, 'w')\n{text}")
    variables = {"PYTHONPATH": os.pathsep.join([str(packages), *sys.path])}
    try:
        results = untouched(project, audited, [*TRAIN, "--resume-if-any"], *EXACT, env=variables)
    finally:
        for name in glob.glob(f"{prefix}*"):  # noqa: PTH207
            Path(name).unlink()
    assert other_than("pass", results) == {}
    assert "forks of a process" in set_up(tmp_path)


def test_a_file_that_it_needs_and_rewrites_starts_each_run_as_the_users(project):
    (project / "settings.json").write_text("{}")
    text = (project / "train.py").read_text()
    (project / "train.py").write_text(
        f"text = open('settings.json').read()\nopen('settings.json', 'w').write(text)\n{text}"
    )
    assert other_than("pass", untouched(project, audited, [*TRAIN, "--resume-if-any"], *EXACT)) == {}


def test_without_strace_it_is_refused(project):
    done = untouched(project, run_audit, TRAIN, path=os.devnull)
    assert done.returncode == 2
    assert "apt install strace" in done.stderr
