"""The states that a history gives are those that the folder really had."""

import os
import random

import pytest

from recorded import printed, record
from trainconform.faults import kills, strace
from trainconform.faults.versions import versions_of
from verdicts import needs_strace

# After each operation the script prints what it sees, and makes a folder outside {out} to mark the place.
LOOK = """
import json
def seen(folder="."):
    for name in sorted(os.listdir(folder)):
        path = os.path.normpath(f"{folder}/{name}")
        if os.path.islink(path): yield path, os.readlink(path)
        elif os.path.isdir(path): yield from [(path, ""), *seen(path)]
        else: yield path, open(path, "rb").read().decode("latin1")
def step(number, action):
    try: action()
    except (OSError, AssertionError, ValueError): pass
    print(json.dumps(dict(seen())))
    os.mkdir(f"../mark-{number}")
def opened(path): return os.open(path, os.O_RDWR)
def store(path, data): mmap.mmap(opened(path), 0).write(data)
def nameless(path, data):
    os.write(file := os.open(".", os.O_RDWR | os.O_TMPFILE), data)
    os.link(f"/proc/self/fd/{file}", path, src_dir_fd=file)
def from_outside(path, data):
    put(outside := os.environ["TMPDIR"] + "/draft", data)
    os.rename(outside, path)
"""
ACTIONS = [
    *["put({a}, {data})"] * 3,
    "put({a}, {data}, 0)",
    "put({a}, {data}, os.O_APPEND)",
    "os.pwrite(opened({a}), {data}, {n})",
    "os.pwritev(opened({a}), [{data}, b'z'], {n}, getattr(os, 'RWF_DSYNC', 0))",
    "os.writev(opened({a}), [b'y', {data}])",
    "os.sendfile(opened({a}), opened({b}), 0, {n})",
    *["os.copy_file_range(opened({b}), opened({a}), 9, 0, {n})"] * hasattr(os, "copy_file_range"),
    "os.truncate({a}, {n})",
    "os.posix_fallocate(opened({a}), 0, {n} + 1)",
    "store({a}, {data})",
    "nameless({a}, {data})",
    "from_outside({a}, {data})",
    "os.rename({a}, {b})",
    "os.rename({a}, os.environ['TMPDIR'] + '/gone' + os.urandom(4).hex())",
    "exchange({a}, {b})",
    "os.link({a}, {b})",
    "os.symlink('d', 'link')",
    *["os.mkdir({folder})"] * 2,
    "os.rename({folder}, 'e')",
    "os.unlink({a})",
    "os.rmdir({folder})",
]
NAMES = ["f", 'é "x", <y>', "d/f", "d/g", "link/f", "e/f"]


@needs_strace
@pytest.mark.parametrize("seed", range(8))
def test_each_state_is_what_the_process_saw(tmp_path, seed):
    chance = random.Random(seed)
    actions = [
        chance.choice(ACTIONS).format(
            a=repr(chance.choice(NAMES)),
            b=repr(chance.choice(NAMES)),
            folder=repr(chance.choice("dde")),
            data=chance.randbytes(chance.randint(1, 12)),
            n=chance.randrange(20),
        )
        for _ in range(150)
    ]
    run = record(tmp_path, LOOK + "\n".join(f"step({at}, lambda: {each})" for at, each in enumerate(actions)))
    marks = [at for at, each in enumerate(run.history.operations) if each.name.startswith("mark-")]
    for action, mark, real in zip(actions, marks, printed(run), strict=True):
        state = run.history.state_after(mark)
        derived = {
            name[4:]: state[name].content.read().decode("latin1") for name in state if name[:4] == "out/"
        }
        assert derived == real, action
    assert not run.history.blind_spots


@needs_strace
def test_a_save_has_a_kill_point_for_each_change_and_three_inside_a_write(tmp_path):
    history = record(
        tmp_path, "put('draft', b'0123456789'); sync('draft'); os.rename('draft', 'new')"
    ).history
    (version,) = versions_of(history)
    points = kills.in_order(
        [*kills.after_each_change(history, 0, 3), *kills.inside_writes(history, version).values()]
    )
    assert [point.where_in(history) for point in points] == [
        "after `create out/draft`",
        *(f"inside `write out/draft`, at byte {count}" for count in (1, 5, 9)),
        "after `write out/draft`, at byte 10",
        "after `rename out/draft to out/new`",
    ]
    assert points[2].state_in(history)["out/draft"].content.read() == b"01234"


@needs_strace
def test_threads_that_write_at_once_leave_no_blind_spot(tmp_path):
    code = """
import threading
def work(name):
    for turn in range(40):
        os.makedirs(f"{turn}", exist_ok=True)
        os.close(put(f"{turn}/{name}.tmp", name.encode() * 3000))
        os.rename(f"{turn}/{name}.tmp", f"{turn}/{name}")
        os.close(put("log", name.encode() * 10, os.O_APPEND))
threads = [threading.Thread(target=work, args=[name]) for name in "abcd"]
[each.start() for each in threads]
"""
    history = record(tmp_path, code).history
    assert not history.blind_spots
    assert len(history.end) == 1 + 40 * 5 + 1


def test_a_trace_is_read_across_threads():
    reader = strace.TraceReader()
    assert reader.read('11  write(3, ""..., 5 <unfinished ...>') is None
    assert [(call.name, call.thread) for call in reader.in_flight()] == [("write", 11)]
    lines = [
        r'12  renameat(4, "\x61", AT_FDCWD, "\x2f\x62") = 0',
        "11  <... write resumed>)              = 5",
        "11  --- SIGCHLD {si_signo=SIGCHLD} ---",
        '11  write(3, ""..., 5) = -1 ENOSPC (No space left on device) (INJECTED)',
    ]
    rename, first, second = filter(None, map(reader.read, lines))
    assert rename.paths() == ["/proc/12/fd/4/a", "/b"]
    assert (first.ordinal, first.result, first.error) == (1, 5, "")
    assert (second.ordinal, second.injected, second.error) == (2, True, "ENOSPC")
