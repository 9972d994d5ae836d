import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainconform.faults import image, strace
from trainconform.faults.crash_states import crash_states
from verdicts import judge_all, other_than, run_report


def hexed(text):
    return "".join(f"\\x{byte:02x}" for byte in os.fsencode(text))


def test_a_save_yields_a_state_for_each_operation_and_three_cuts(tmp_path):
    (tmp_path / "old").write_bytes(b"before")
    images = [image.take(tmp_path)]
    for operation in [
        (tmp_path / "draft").touch,
        lambda: (tmp_path / "draft").write_bytes(b"0123456789"),
        lambda: None,
        lambda: (tmp_path / "draft").rename(tmp_path / "new"),
        (tmp_path / "old").unlink,
    ]:
        operation()
        images.append(image.take(tmp_path))
    states = crash_states(images)
    assert [state.point for state in states] == [
        "killed before creating draft",
        "killed after creating draft, before writing draft up to byte 10",
        *(f"killed while writing draft, after {count} of its 10 bytes" for count in (1, 5, 9)),
        "killed after writing draft up to byte 10, before renaming draft to new",
        "killed after renaming draft to new, before deleting old",
        "killed after deleting old, at the save's end",
    ]
    assert states[3].image[Path("draft")].data == b"01234"
    assert [state.finished for state in states] == [False] * 7 + [True]


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.binary(max_size=30), st.binary(min_size=1, max_size=30))
def test_a_cut_overwrite_has_new_bytes_and_then_old_ones(old, written):
    new = written + old[len(written) :]
    states = crash_states([{Path("f"): image.Entry("file", data, 1, 0)} for data in (old, new)])
    possible = {new[:count] + old[count:] for count in range(len(new) + 1)}
    assert {state.image[Path("f")].data for state in states} <= possible


def test_an_image_restores_contents_links_and_times(tmp_path):
    folder = tmp_path / "run"
    (folder / "a" / "empty").mkdir(parents=True)
    (folder / "a" / "file").write_bytes(b"x")
    (folder / "last").symlink_to("a")
    os.utime(folder / "a", (5, 5))
    taken = image.take(folder)
    (folder / "stray").touch()
    image.restore(taken, folder)
    before, after = (
        {name: (e.kind, e.data, e.mtime_ns) for name, e in each.items()}
        for each in (taken, image.take(folder))
    )
    assert before == after
    assert len(after) == 4


def test_a_trace_is_read_across_threads_descriptors_and_odd_names():
    odd = 'é "x", <y>'
    trace = f"""\
11  write(3<{hexed("/run/" + odd)}>, ""..., 5 <unfinished ...>
12  renameat(4<{hexed("/run")}>, "{hexed("a")}", AT_FDCWD<{hexed("/cwd")}>, "{hexed("b")}") = 0
11  <... write resumed>)              = 5
11  --- SIGCHLD {{si_signo=SIGCHLD}} ---
11  write(3<{hexed("/run/c")}>, ""..., 5) = -1 ENOSPC (No space left on device) (INJECTED)
12  sendfile(7<{hexed("/to")}>, 6<{hexed("/from")}>, [0] => [3], 8) = 3
12  unlink("{hexed("./d")}")  = 0
"""
    calls = strace.parse(trace, Path("/cwd"))
    assert [(call.name, call.ordinal, list(map(str, call.paths)), call.injected) for call in calls] == [
        ("renameat", 1, ["/run/a", "/cwd/b"], False),
        ("write", 1, [f"/run/{odd}"], False),
        ("write", 2, ["/run/c"], True),
        ("sendfile", 1, ["/from", "/to"], False),
        ("unlink", 1, ["/cwd/d"], False),
    ]


@pytest.mark.slow
def test_without_strace_the_sweep_says_that_it_is_partial(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    done, results = run_report("reference", tmp_path, "--select", "crash.*")
    assert other_than("pass", results) == {"crash.synced-before-delete": "not-run"}, done.stdout
    assert "strace is not installed" in results["crash.synced-before-delete"]["message"]
    for clause in (
        "kill-during-save",
        "never-zero-snapshots",
        "write-error-reported",
        "write-error-keeps-previous",
    ):
        partial, *_, tried = results[f"crash.{clause}"]["notes"]
        assert partial.startswith("partial sweep")
        assert int(tried.rpartition("tried: ")[2]) > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "clause"),
    [
        ("TakesAnyBytesForAFile", "crash.kill-during-save"),
        ("WritesInPlaceInNativeCode", "crash.kill-during-save"),
        ("DeletesBeforeWriting", "crash.never-zero-snapshots"),
        ("SwallowsARefusal", "crash.write-error-reported"),
        ("RewritesItsIndex", "crash.write-error-keeps-previous"),
        ("NamesDraftsAtRandom", "crash.no-litter"),
    ],
)
def test_the_partial_sweep_still_finds_these(backend, clause, monkeypatch):
    monkeypatch.setattr(strace, "why_unavailable", lambda: "strace is not installed")
    (result,) = judge_all(f"faulty:{backend}", clause)
    assert result.outcome == "violation", result.message


def test_an_strace_that_may_not_trace_counts_as_absent(monkeypatch):
    refusal = subprocess.CompletedProcess(
        [], 1, "", "strace: ptrace(PTRACE_TRACEME, ...): Operation not permitted"
    )
    monkeypatch.setattr(strace.shutil, "which", lambda name: name)
    monkeypatch.setattr(strace.subprocess, "run", lambda *_, **__: refusal)
    assert "Operation not permitted" in strace.why_unavailable.__wrapped__()
