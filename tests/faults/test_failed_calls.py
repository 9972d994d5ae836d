"""A failed call counts only if it is the one that was aimed at."""

import errno

import pytest

from recorded import printed, record
from trainconform.faults.history import History, Kind, Operation
from trainconform.faults.strace import SystemCall
from trainconform.faults.write_faults import (
    FailedCall,
    FailedInEachThread,
    InterceptedSync,
    can_fail_to_sync,
    ways_to_fail,
)
from verdicts import needs_seccomp, needs_strace

# Three saves, after `extra` calls on a file elsewhere.
SAVES = """
elsewhere = os.open("/dev/null", os.O_WRONLY)
for _ in range({extra}):
    os.write(elsewhere, b"x")
    libc.fsync(elsewhere)
for _ in range(3):
    os.fsync(put("draft"))
"""


def second(history, kind):
    return [at for at, each in enumerate(history.operations) if each.kind == kind][1]


def failed_write(history):
    return next(ways_to_fail(history, second(history, Kind.WRITE), str, alone=False))


def failed_sync(history):
    sync = history.operations[second(history, Kind.SYNC)]
    return FailedInEachThread.at(history, sync, [sync], str)


@needs_strace
@pytest.mark.parametrize("aim", [failed_write, failed_sync])
@pytest.mark.parametrize(("extra", "strikes"), [(0, False), (1, True), (2, False), (3, False)])
def test_a_number_that_another_call_has_taken_is_a_miss(tmp_path, aim, extra, strikes):
    """It lands in the next save, on its target, in the save before, or outside the folder."""
    fault = aim(record(tmp_path, SAVES.format(extra=1)).history)
    assert isinstance(fault, FailedCall)
    run = record(tmp_path, SAVES.format(extra=extra), fault=fault)
    assert (run.spec.fault.struck, run.spec.fault.missed) == (strikes, not strikes)
    assert sum(bool(each.error) for each in run.history.operations) == (extra < 3)


SYNCFS = """
def syncfs(file):
    if ctypes.CDLL(None, use_errno=True).syncfs(file): raise OSError(ctypes.get_errno(), "")
"""
# Each of three threads makes its first sync.
THREADS = """
import threading
def save():
    file = put("draft")
    mapped = mmap.mmap(file, 0)
    try: {call}
    except OSError as error: print(error.errno)
    else: print(0)
for _ in range(3):
    (thread := threading.Thread(target=save)).start()
    thread.join()
"""


@needs_strace
@needs_seccomp
@pytest.mark.parametrize("call", ["os.fsync(file)", "os.fdatasync(file)", "mapped.flush()", "syncfs(file)"])
def test_an_intercepted_sync_fails_alone_and_leaves_the_history_whole(tmp_path, call):
    code = SYNCFS + THREADS.format(call=call)
    history = record(tmp_path, code).history
    at = second(history, Kind.SYNC)
    run = record(tmp_path, code, fault=InterceptedSync.at(history, history.operations[at], str))
    assert printed(run) == [0, errno.EIO, 0]
    assert run.spec.fault.struck and run.spec.fault.hit is run.history.operations[at]
    assert [(str(x), x.span) for x in run.history.operations] == [
        (str(x), x.span) for x in history.operations
    ]


def made(call, name, thread, ordinal, injected=False):
    kind = Kind.SYNC if call == "fsync" else Kind.WRITE
    return Operation(kind, name, call=SystemCall(call, thread, ordinal, "", injected=injected))


def after(fault, *operations):
    for operation in operations:
        fault.see(operation, 0, None, {})
    return fault


@pytest.mark.parametrize(
    ("threads", "failing", "strikes"), [((2, 2, 2), 1, True), ((3, 3, 2), 1, True), ((2, 3, 2), 2, False)]
)
def test_a_pool_may_share_out_the_calls_on_a_path(tmp_path, threads, failing, strikes):
    history = History(tmp_path, {}, [made("write", "shard", 2, n) for n in (5, 6, 7)], main_thread=1)
    fault = next(ways_to_fail(history, 1, str, alone=True))
    assert (fault.path, fault.ordinal) == ("shard", 2)
    run = [made("write", "shard", thread, 0, at == failing) for at, thread in enumerate(threads)]
    assert after(fault, *run).struck == strikes


def test_a_trace_of_the_main_thread_lacks_the_calls_of_others(tmp_path):
    history = History(tmp_path, {}, [made("write", "log", 2, 1), made("write", "log", 1, 1)], main_thread=1)
    fault = next(ways_to_fail(history, 1, str, alone=True))
    assert after(fault, made("write", "log", 1, 1, injected=True)).struck


@pytest.mark.parametrize(("earlier", "strikes"), [(0, False), (1, True), (2, True), (3, False)])
def test_a_pools_sync_may_be_any_like_it_in_that_save(tmp_path, earlier, strikes):
    syncs = [made("fsync", "shard", *numbers) for numbers in [(2, 1), (2, 2), (3, 1), (3, 2)]]
    assert all(map(can_fail_to_sync, syncs))
    fault = FailedInEachThread.at(History(tmp_path, {}, syncs), syncs[1], syncs[1:3], str)
    assert after(fault, *syncs[:earlier], made("fsync", "shard", 3, 2, injected=True)).struck == strikes
