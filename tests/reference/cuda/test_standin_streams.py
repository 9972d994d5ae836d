"""Each test plants a missing wait, which the stand-in must catch, and shows that the wait cures it."""

import os
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest

import standin

both_ways = pytest.mark.parametrize("waits", [True, False], ids=["waits", "planted"])


@pytest.fixture
def cp():
    return standin.new_cupy()


@pytest.fixture
def gpu(cp):
    return standin.gpu_of(cp)


@pytest.fixture
def side(cp):
    return cp.cuda.Stream(non_blocking=True)


@pytest.fixture
def x(cp, gpu):
    array = cp.arange(4.0)
    gpu.catch_up()
    return array


def pinned(cp, value=0.0):
    host = np.frombuffer(cp.cuda.alloc_pinned_memory(32), "float64", 4)
    host[...] = value
    return host


@contextmanager
def caught_unless(waits, gpu, words):
    with suppress(standin.Mistake):
        yield
    assert [words in str(mistake) for mistake in gpu.mistakes] == ([] if waits else [True])


def poll_twice(polled):
    assert [polled.done, polled.done] == [False, True]


def through_the_null_stream(cp, side):
    cp.cuda.Stream.null.wait_event(side.record())
    cp.ones(1).get()


@pytest.mark.parametrize(
    ("wait", "syncs"),
    [
        (lambda cp, side: side.synchronize(), 1),
        (lambda cp, side: side.record().synchronize(), 1),
        (lambda cp, side: cp.cuda.Device().synchronize(), 1),
        (lambda cp, side: cp.cuda.runtime.deviceSynchronize(), 1),
        (through_the_null_stream, 1),
        (lambda cp, side: poll_twice(side.record()), 0),
        (lambda cp, side: poll_twice(side), 0),
        (lambda cp, side: standin.gpu_of(cp).catch_up(), 0),
    ],
)
def test_a_download_arrives_only_once_waited_for(cp, gpu, side, x, wait, syncs):
    host, too_early = pinned(cp), side.record()
    x.get(stream=side, out=host, blocking=False)
    too_early.synchronize()
    cp.cuda.Stream.null.synchronize()
    cp.cuda.Event().synchronize()
    assert not side.record().done and np.isnan(host).all()
    wait(cp, side)
    assert host.tolist() == [0, 1, 2, 3]
    assert (gpu.syncs - 3, gpu.copies[0], gpu.mistakes) == (syncs, ("d2h", 32, True, True), [])


def test_copies_through_one_pinned_buffer_keep_their_order(cp, gpu, x):
    host, first, second = pinned(cp, 7), cp.empty(4), cp.empty(4)
    first.set(host)
    x.get(out=host, blocking=False)
    second.set(host)
    (x + 1)[:2].get(out=host[2:], blocking=False)
    assert (first.tolist(), second.tolist(), host.tolist()) == ([7] * 4, [0, 1, 2, 3], [0, 1, 1, 2])
    assert not gpu.mistakes


@both_ways
@pytest.mark.parametrize("upload", [lambda cp, x, host: x.set(host), lambda cp, x, host: cp.asarray(host)])
def test_reusing_an_uploads_source(cp, gpu, x, upload, waits):
    host = pinned(cp)
    with caught_unless(waits, gpu, "changed the source"):
        upload(cp, x, host)
        if waits:
            cp.cuda.Stream.null.synchronize()
        host[3] = 1


def test_a_pageable_source_may_change_at_once(gpu, x):
    host = np.ones(4)
    x.set(host)
    host[...] = 2
    assert (x.tolist(), gpu.copies[0], gpu.mistakes) == ([1] * 4, ("h2d", 32, False, False), [])


@both_ways
def test_writing_to_a_downloads_target(cp, gpu, side, x, waits):
    host = pinned(cp)
    with caught_unless(waits, gpu, "changed the target"):
        x.get(stream=side, out=host, blocking=False)
        if waits:
            side.synchronize()
        host[0] = 1


@both_ways
@pytest.mark.parametrize("move", [lambda x, host: x.set(host), lambda x, h: x.get(out=h, blocking=False)])
def test_freeing_pinned_memory(cp, gpu, x, move, waits):
    host = pinned(cp)
    with caught_unless(waits, gpu, "pinned memory was freed"):
        move(x, host)
        if waits:
            cp.cuda.Stream.null.synchronize()
        del host


def test_asarray_keeps_its_pinned_source_alive(cp, gpu):
    x = cp.asarray(pinned(cp, 5))
    assert (x.tolist(), gpu.mistakes) == ([5] * 4, [])


@both_ways
@pytest.mark.parametrize("first_on_side", [True, False])
@pytest.mark.parametrize(("first", "second"), [("write", "read"), ("read", "write"), ("write", "write")])
def test_conflicts_between_streams(cp, gpu, side, x, first, second, first_on_side, waits):
    use = {"read": x.sum, "write": lambda: x[1:].fill(1)}
    one, other = (side, cp.cuda.Stream.null) if first_on_side else (cp.cuda.Stream.null, side)
    with caught_unless(waits, gpu, f"{second}-after-{first}"):
        too_early = one.record()
        with one:
            use[first]()
        other.wait_event(one.record() if waits else too_early)
        with other:
            use[second]()


def test_reads_and_separate_ranges_do_not_conflict(gpu, side, x):
    x[0] = x[2:].sum()
    with side:
        x[1] = x[2:].max()
    gpu.catch_up()
    assert (x.tolist(), gpu.mistakes) == ([5, 3, 2, 3], [])


@both_ways
def test_order_passes_through_a_third_stream(cp, gpu, side, x, waits):
    third = cp.cuda.Stream(non_blocking=True)
    with caught_unless(waits, gpu, "read-after-write"):
        x += 1
        if waits:
            third.wait_event(cp.cuda.Stream.null.record())
        side.wait_event(third.record())
        x.get(stream=side)


@both_ways
def test_two_streams_that_share_pinned_memory(cp, gpu, side, x, waits):
    host = pinned(cp)
    with caught_unless(waits, gpu, "read-after-write"):
        x.get(stream=side, out=host, blocking=False)
        if waits:
            cp.cuda.Stream.null.wait_event(side.record())
        cp.asarray(host)


@both_ways
def test_freeing_what_another_stream_reads(cp, gpu, side, waits):
    array, host = cp.ones(4), pinned(cp)
    with caught_unless(waits, gpu, "buffer was freed"):
        side.wait_event(cp.cuda.Stream.null.record())
        array.get(stream=side, out=host, blocking=False)
        if waits:
            cp.cuda.Stream.null.wait_event(side.record())
        del array


@both_ways
def test_filling_another_streams_new_buffer(cp, gpu, side, waits):
    host = pinned(cp)
    with caught_unless(waits, gpu, "without waiting for its allocation"):
        cp.ones(4).sum()
        array = cp.empty(4)
        if waits:
            side.wait_event(cp.cuda.Stream.null.record())
        array.set(host, stream=side)


def test_elapsed_time_needs_complete_and_timed_events(cp, gpu):
    start, end, untimed = cp.cuda.Event(), cp.cuda.Event(), cp.cuda.Event(disable_timing=True)
    for event in (untimed, start, end):
        event.record()
    start.synchronize()
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="NotReady"):
        cp.cuda.get_elapsed_time(start, end)
    end.synchronize()
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError, match="InvalidResourceHandle"):
        cp.cuda.get_elapsed_time(untimed, end)
    assert end.done and cp.cuda.get_elapsed_time(start, end) > 0
    assert len(gpu.mistakes) == 2


def test_threads_have_their_own_current_stream_and_share_the_counters(cp, gpu, side, x):
    streams = []

    def work():
        streams.append(cp.cuda.get_current_stream())
        for _ in range(200):
            cp.add(x, 1, out=x).get()

    threads = [threading.Thread(target=work, name=name) for name in "ab"]
    with side:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert cp.cuda.get_current_stream() is side
    assert streams == [cp.cuda.Stream.null] * 2 and gpu.syncs_by_thread == {"a": 200, "b": 200}
    assert x.tolist() == [400, 401, 402, 403]


def error_in_fork(call):
    """Return whether `call` raises CUDA's initialization error in a forked child."""
    if not (pid := os.fork()):
        status = 2
        try:
            call()
            status = 0
        except standin.real.cupy.cuda.runtime.CUDARuntimeError as error:
            status = 1 if "cudaErrorInitializationError" in str(error) else 2
        finally:
            os._exit(status)
    return {0: False, 1: True}[os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize(
    ("call", "fails"),
    [
        (lambda cp, held: held[0].get(), True),
        (lambda cp, held: held[0] + 1, True),
        (lambda cp, held: cp.asarray([1]), True),
        (lambda cp, held: cp.cuda.Event(), True),
        (lambda cp, held: cp.cuda.alloc_pinned_memory(8), True),
        (lambda cp, held: held[0][1:].reshape(1, 3).T.shape, False),
        (lambda cp, held: held.clear(), False),
    ],
)
def test_a_forked_child_cannot_call_cuda(cp, gpu, call, fails):
    held = [cp.ones(4)]
    assert error_in_fork(lambda: call(cp, held)) == fails
    assert len(gpu.mistakes) == fails


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_was_forked_first_may_start_cuda(cp):
    assert not error_in_fork(lambda: cp.ones(4).get())
    assert not standin.is_started(cp)
