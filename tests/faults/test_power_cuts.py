import random

import pytest

from recorded import record
from trainconform.faults.history import Kind
from trainconform.faults.power_cuts import SECTOR_BYTES, moments, power_cuts
from verdicts import needs_strace

pytestmark = needs_strace
START = "put('old', b'o'); os.mkdir('a'); os.mkdir('b'); libc.syncfs(put('a/f', b'f'))\n"
BEFORE = {"old": b"o", "a/f": b"f"}


def files(state):
    found = {name: entry for name, entry in state.items() if entry.kind != "folder"}
    return {name.removeprefix("out/"): entry.content.read() for name, entry in found.items()}


def left_at_the_end(history, **options):
    return [files(cut.state) for cut in power_cuts(history, [len(history.operations) - 1], **options)]


def changed(**changes):
    state = BEFORE | {name.replace("_", "/"): data for name, data in changes.items()}
    return {name: data for name, data in state.items() if data is not None}


# What a job does, and exactly the states that a power cut at its end leaves.
JOBS = {
    "put('new', b'n')": [{}, {"new": b""}, {"new": b"\0"}, {"new": b"n"}],
    "put('new', b'n'); sync('new'); sync('.')": [{"new": b"n"}],
    "put('old', b'nn')": [{}, {"old": b""}, {"old": b"\0\0"}, {"old": b"nn"}],
    "put('old', b'n', 0)": [{}, {"old": b"n"}],
    "put('old', b'n', os.O_APPEND)": [{}, {"old": b"o\0"}, {"old": b"on"}],
    "put('t', b'n', os.O_SYNC); os.rename('t', 'old')": [{}, {"t": b"n"}, {"old": b"n"}],
    "put('t', b'n'); os.rename('t', 'old'); sync('.')": [{"old": b""}, {"old": b"\0"}, {"old": b"n"}],
    "put('new', b'n', os.O_SYNC); os.unlink('old')": [
        {},
        {"new": b"n"},
        {"old": None},
        {"old": None, "new": b"n"},
    ],
    "os.rename('a/f', 'b/f')": [{}, {"a_f": None, "b_f": b"f"}],
    "os.rename('a/f', 'b/f'); sync('a')": [{"a_f": None, "b_f": b"f"}],
    "os.rename('a/f', 'b/f'); sync('b')": [{"a_f": None, "b_f": b"f"}],
    "os.mkdir('c'); os.rename('a/f', 'c/f')": [{}, {"a_f": None, "c_f": b"f"}],
    "os.rename('a/f', 'b/f'); os.rmdir('a')": [{}, {"a_f": None, "b_f": b"f"}],
    "os.rename('a', 'c')": [{}, {"a_f": None, "c_f": b"f"}],
    "os.rename('a', os.environ['TMPDIR'] + '/a')": [{}, {"a_f": None}],
    "put('b/g', b'g', os.O_SYNC); os.rename('b', 'c'); sync('.')": [{}, {"c_g": b"g"}],
    "put('b/g', b'g', os.O_SYNC); sync('b'); exchange('a', 'b')": [
        {"b_g": b"g"},
        {"a_f": None, "a_g": b"g", "b_f": b"f"},
    ],
    "os.link('old', 'twin'); sync('.'); put('twin', b'n', 0)": [{"twin": b"o"}, {"old": b"n", "twin": b"n"}],
    "os.symlink('old', 'last')": [{}, {"last": b"old"}],
    "os.mkdir('c'); put('c/g', b'g', os.O_SYNC); sync('c')": [{}, {"c_g": b"g"}],
    "os.fork() or (put('new', b'n'), os._exit(0)); os.wait(); sync('new'); sync('.')": [{"new": b"n"}],
}


@pytest.mark.parametrize("job", JOBS)
def test_the_states_that_a_job_leaves(tmp_path, job):
    found = left_at_the_end(record(tmp_path, START + job).history)
    assert {frozenset(each.items()) for each in found} == {
        frozenset(changed(**each).items()) for each in JOBS[job]
    }


def test_a_given_folder_needs_no_sync(tmp_path):
    history = record(
        tmp_path, START + "os.makedirs('c/d'); put('c/d/g', b'g', os.O_SYNC); sync('c/d')"
    ).history
    assert left_at_the_end(history, given=["out/c/d"]) == [changed(c_d_g=b"g")]


@pytest.mark.parametrize(("retry", "is_safe"), [("", False), ("put('old', b'n', 0);", True)])
def test_a_failed_sync_drops_the_data_until_it_is_written_again(tmp_path, retry, is_safe):
    history = record(tmp_path, START + f"put('old', b'n', 0); sync('old'); {retry} sync('old')").history
    [each for each in history.operations if each.kind == Kind.SYNC][-2].error = "EIO"
    assert left_at_the_end(history) == [changed(old=b"n")] + [BEFORE] * (not is_safe)


def test_a_write_is_torn_only_between_sectors(tmp_path):
    history = record(
        tmp_path, START + "sync(put('f', b'o' * 2000) and 'f'); put('f', b'n' * 1500, 0)"
    ).history
    new, old = b"n" * SECTOR_BYTES, b"o" * SECTOR_BYTES
    assert (new + old).ljust(1500, b"n").ljust(2000, b"o") in [e.get("f") for e in left_at_the_end(history)]


def random_job(seed):
    """Calls that make no sense fail, and are not recorded. Each write has a byte of its own."""
    draw, lines = random.Random(seed), ["import contextlib"]

    def path():
        return repr(draw.choice(["", "", "a/", "b/", "a/b/"]) + draw.choice(["f", "g", "a", "b"]))

    for number in range(1, 120):
        write = f"put({path()}, bytes([{number}]) * {draw.choice([3, 700, 1500])}, "
        call = draw.choice(
            [
                *(f"{write}{flags})" for flags in ("0", "os.O_TRUNC", "os.O_APPEND", "os.O_SYNC")),
                *(
                    f"{name}({path()}, {path()})"
                    for name in ("os.rename", "os.rename", "exchange", "os.link")
                ),
                *(f"{name}({path()})" for name in ("os.mkdir", "os.rmdir", "os.unlink", "sync")),
                f"os.truncate({path()}, {draw.choice([1, 900])})",
                *["sync('.')"] * (number % 3 == 0),
            ]
        )
        lines.append(f"with contextlib.suppress(OSError, AssertionError): {call}")
    return START + "\n".join([*lines, "libc.syncfs(os.open('.', os.O_RDONLY))"])


@pytest.mark.parametrize("seed", range(6))
def test_random_jobs_leave_only_possible_states(tmp_path, seed):
    history = record(tmp_path, random_job(seed)).history
    states = [history.start, *map(history.state_after, range(len(history.operations)))]
    synced = next(at for at, each in enumerate(history.operations) if each.name == "everything")
    cuts = power_cuts(history, moments(history, synced))
    assert len(cuts) > 50
    assert cuts == power_cuts(history, moments(history, synced))
    assert len({frozenset(cut.state.items()) for cut in cuts}) == len(cuts)
    assert left_at_the_end(history) == [files(history.end)]
    for cut in cuts:
        past = states[synced + 1 : cut.index + 2]
        nodes = [entry.node for entry in cut.state.values()]
        # Moving a file about never loses it. Only a link gives it a second name that can be undone.
        linked = {e.node for op in history.operations if op.kind == Kind.LINK for e in op.changes.values()}
        lasting = set.intersection(*({entry.node for entry in state.values()} for state in past))
        assert lasting - linked <= set(nodes), cut.where_in(history)
        for name, entry in cut.state.items():
            assert "/" not in name or cut.state[name.rpartition("/")[0]].kind == "folder"
            assert nodes.count(entry.node) == 1 or entry.node in linked
            versions = {e.content for state in past for e in state.values() if e.node == entry.node}
            if entry.content not in versions:
                data = entry.content.read()
                known = [each.read().ljust(len(data), b"\0") for each in versions]
                assert all(byte == 0 or any(byte == e[at] for e in known) for at, byte in enumerate(data))
                assert len(versions) > 1, "a file that was not written has changed"
