import ctypes
import os
import signal
import threading
import traceback
import warnings

import psutil
import pytest

from reference.loader.datasets import Calling, Stream, flat, hang, holdings, pids
from trainref.io import DataLoader

both_ways = pytest.mark.parametrize("workers", [0, 2])


class TwoArguments(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")
        self.line = line


def local_error():
    class Local(KeyError):
        pass

    return Local("no such key")


def holding_a_lock():
    error = ValueError("locked")
    error.lock = threading.Lock()
    return error


ERRORS = [
    KeyError("k"),
    FileNotFoundError(2, "gone", "a.png"),
    UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
    SystemExit(3),
    TwoArguments("a.csv", 7),
    local_error(),
    holding_a_lock(),
]


def failing_at(bad_index, fail):
    return Calling(8, lambda index: fail() if index == bad_index else index)


def raising(error):
    def the_culprit(*_):
        raise error

    return the_culprit


@both_ways
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_exception_arrives_in_turn_with_type_message_and_traceback(error, workers):
    before, seen = holdings(), []
    with pytest.raises(type(error)) as caught:
        seen.extend(DataLoader(failing_at(3, raising(error)), num_workers=workers))
    assert flat(seen) == [0, 1, 2]
    assert str(caught.value) == str(error)
    assert getattr(caught.value, "line", None) == getattr(error, "line", None)
    assert "in the_culprit" in "".join(traceback.format_exception(caught.value))
    assert holdings() == before


@both_ways
def test_a_stray_stop_iteration_is_an_error(workers):
    stop = raising(StopIteration())
    with pytest.raises(RuntimeError, match="StopIteration at index 3"):
        list(DataLoader(failing_at(3, stop), num_workers=workers))
    with pytest.raises(RuntimeError, match="collate_fn raised StopIteration"):
        list(DataLoader(range(4), collate_fn=stop, num_workers=workers))


def test_errors_of_streams_init_and_pickling_arrive():
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(Stream(lambda: (1 / item for item in (1, 0))), num_workers=1))
    with pytest.raises(RuntimeError, match="worker_init_fn raised StopIteration"):
        list(DataLoader(range(4), num_workers=1, worker_init_fn=raising(StopIteration())))
    with pytest.raises(TypeError, match="pickle"):
        list(DataLoader(range(4), num_workers=1, collate_fn=lambda _: threading.Lock()))


@pytest.mark.parametrize(
    ("die", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"was killed by signal 9 \(SIGKILL\)"),
        (lambda: os._exit(0), "exited with status 0"),
    ],
)
def test_a_dead_worker_is_named(die, message):
    before = holdings()
    with pytest.raises(RuntimeError, match=rf"worker 1 \(pid \d+\) {message}"):
        list(DataLoader(failing_at(3, die), num_workers=2))
    assert holdings() == before


def test_a_death_is_noticed_while_another_worker_is_stuck():
    with pytest.raises(RuntimeError, match=r"worker 1 .* status 5"):
        list(DataLoader(Calling(4, lambda index: os._exit(5) if index == 1 else hang()), num_workers=2))


def test_timeout():
    before = holdings()
    with pytest.raises(TimeoutError, match=r"no batch in 0.05 s"):
        list(DataLoader(failing_at(0, hang), num_workers=1, timeout=0.05))
    assert holdings() == before


def test_a_break_leaves_nothing_though_workers_are_stuck_holding_the_gil():
    def sample(index):
        return ctypes.PyDLL(None).sleep(600) if index else 0

    before = holdings()
    for dataset in (Calling(8, sample), Stream(lambda: map(sample, range(8)))):
        loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
        for _ in loader:
            assert holdings() != before
            break
        assert holdings() == before


def test_the_last_batch_close_and_dropping_the_loader_end_workers():
    before = holdings()
    batches = iter(DataLoader(range(2), num_workers=2))
    next(batches), next(batches)
    assert holdings() == before
    loader = DataLoader(range(4), num_workers=2, persistent_workers=True)
    batches = iter(loader)
    next(batches)
    list(loader)
    loader.close()
    assert holdings() == before
    list(loader)
    del loader, batches
    assert holdings() == before


def test_workers_hold_nothing_of_other_workers():
    first, second = (iter(DataLoader(pids(20), num_workers=2)) for _ in range(2))
    workers = flat([next(first), next(first), next(second), next(second)])
    assert len({psutil.Process(pid).num_fds() for pid in workers}) == 1


def test_workers_outlast_the_thread_that_started_them_and_do_not_warn():
    batches = iter(DataLoader(range(20), num_workers=2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        thread = threading.Thread(target=next, args=[batches])
        thread.start()
        thread.join()
    assert flat(batches) == list(range(1, 20))
    assert not caught


STUCK_WORKERS = """
    import ctypes, os
    from trainref.io import DataLoader

    class Stuck:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            os.write(1, b"%d\\n" % os.getpid())
            while True:
                ctypes.PyDLL(None).sleep(600)

    list(DataLoader(Stuck(), num_workers=2))
"""


@pytest.mark.parametrize(
    ("send", "number"), [(os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM)]
)
def test_stuck_workers_end_with_their_parent(start_script, send, number):
    parent = start_script(STUCK_WORKERS)
    assert len({parent.stdout.readline(), parent.stdout.readline()}) == 2
    send(parent.pid, number)
    _, errors = parent.communicate(timeout=60)  # the pipes stay open while any worker lives
    assert parent.returncode == -number
    assert errors.count("Traceback") == (number == signal.SIGINT)


def test_a_signal_to_the_group_reaches_the_parents_handler_alone(start_script):
    parent = start_script("""
        import os, signal
        from trainref.io import DataLoader

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda *_: os.write(1, b"saved "))
        signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        total = 0
        for batch in DataLoader(range(20), num_workers=2):
            total += batch.numpy()[0]
            if signals:
                os.killpg(0, signals.pop())
        print(total)
    """)
    assert parent.communicate(timeout=60) == ("saved saved saved 190\n", "")


@pytest.mark.slow
def test_workers_start_while_another_thread_prints_and_draws(start_script):
    parent = start_script("""
        import threading
        import numpy as np
        from trainref.io import DataLoader

        def busy():
            while not done.is_set():
                print(".", end="", flush=True)
                np.random.random(10_000)

        class Chatty(list):
            def __getitem__(self, index):
                print("w", end="", flush=True)
                return np.random.random()

        done = threading.Event()
        threading.Thread(target=busy).start()
        loader = DataLoader(Chatty([0, 0]), num_workers=2, timeout=30)
        try:
            for _ in range(30):
                list(loader)
        finally:
            done.set()
    """)
    output, errors = parent.communicate(timeout=120)
    assert (output.count("w"), errors) == (60, "")
