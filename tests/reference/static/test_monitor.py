import logging
import queue
import threading
import time

import numpy as np
import pytest

import trainref
from trainref.static import FetchHandler, FetchHandlerMonitor, Program, Scope

DEADLINE = 60


class Recorder(FetchHandler):
    def __init__(self, var_dict, period_secs=0.001, action=None):
        super().__init__(var_dict, period_secs)
        self.calls = queue.Queue()
        self.action = action

    def handler(self, res_dict):
        self.calls.put(res_dict)
        if self.action:
            self.action(res_dict)

    def next_call(self):
        return self.calls.get(timeout=DEADLINE)


def monitor_threads():
    return [thread for thread in threading.enumerate() if thread.name == "trainref-monitor"]


@pytest.fixture
def scope():
    scope = Scope()
    scope.var("w").get_tensor().set(np.arange(3.0), trainref.CPUPlace())
    yield scope
    assert not monitor_threads()


def test_a_scope_copies_in_and_out(scope):
    source = np.ones(2, "int32")
    scope.var("v").get_tensor().set(source, trainref.CPUPlace())
    source[:] = 5
    np.array(scope.find_var("v").get_tensor())[:] = 7
    np.testing.assert_array_equal(np.array(scope.var("v").get_tensor()), np.ones(2, "int32"), strict=True)
    assert scope.find_var("other") is None
    with pytest.raises(ValueError, match="no value yet"):
        np.array(scope.var("other").get_tensor())


def test_a_program_declares_a_name_once():
    block = Program().current_block()
    variable = block.create_var(name="x", type="float32")
    assert (variable.name, variable.dtype) == ("x", np.float32)
    assert block.create_var(name="x", type="float32") is variable
    with pytest.raises(ValueError, match="already declared as float32"):
        block.create_var(name="x", type="int64")


def test_the_handler_gets_its_own_keys_and_its_own_copies(scope):
    variable = Program().current_block().create_var(name="w", type="float64")
    handler = Recorder({"a": variable, "b": "w"})
    with FetchHandlerMonitor(scope, handler):
        first = handler.next_call()
        first["a"][:] = -1
        assert first["b"].tolist() == handler.next_call()["a"].tolist() == [0, 1, 2]
        scope.update({"w": np.array([9.0])})
        while handler.next_call()["a"].tolist() != [9]:
            pass
    assert list(first) == ["a", "b"]


def test_calls_are_at_least_a_period_apart(scope):
    times = [time.monotonic()]
    handler = Recorder({"w": "w"}, 0.02, lambda _: times.append(time.monotonic()))
    with FetchHandlerMonitor(scope, handler):
        for _ in range(4):
            handler.next_call()
    assert np.diff(times).min() >= 0.0199


def test_missing_variables_are_none_with_one_warning_each(scope):
    scope.var("unset")
    handler = Recorder({"none": None, "also_none": None, "absent": "absent", "unset": "unset", "w": "w"})
    with pytest.warns(UserWarning) as caught, FetchHandlerMonitor(scope, handler):
        handler.next_call()
        values = handler.next_call()
    assert [key for key, value in values.items() if value is None] == ["none", "also_none", "absent", "unset"]
    assert len(caught) == 4


def test_values_set_together_arrive_together(scope):
    scope.update({"a": 0, "b": 0})
    handler = Recorder({"a": "a", "b": "b"})
    with FetchHandlerMonitor(scope, handler):
        step = 0
        while handler.calls.qsize() < 10:
            step += 1
            scope.update({"a": step, "b": step})
    assert all(values["a"] == values["b"] for values in handler.calls.queue)


def test_stop_does_not_wait_out_the_period(scope):
    handler = Recorder({"w": "w"}, period_secs=1e6)
    with FetchHandlerMonitor(scope, handler):
        pass
    assert handler.calls.empty()


def test_stop_waits_for_the_call_in_progress(scope):
    release, ended = threading.Event(), []
    handler = Recorder({"w": "w"}, action=lambda _: ended.append(release.wait(DEADLINE)))
    with FetchHandlerMonitor(scope, handler):
        handler.next_call()
        threading.Timer(0.02, release.set).start()
    assert ended[0] is True


def test_it_stops_twice_and_starts_again(scope):
    handler = Recorder({"w": "w"})
    monitor = FetchHandlerMonitor(scope, handler)
    monitor.stop()
    for _ in range(2):
        handler.calls = queue.Queue()
        monitor.start()
        with pytest.raises(RuntimeError, match="already running"):
            monitor.start()
        handler.next_call()
        monitor.stop()
        monitor.stop()
        assert not monitor_threads()


def test_the_handler_may_stop_and_restart_the_monitor(scope):
    done = threading.Event()

    def action(_):
        monitor.stop()
        if handler.calls.qsize() == 1:
            monitor.start()
            monitor.stop()
            monitor.start()
        else:
            done.set()

    handler = Recorder({"w": "w"}, action=action)
    monitor = FetchHandlerMonitor(scope, handler)
    monitor.start()
    assert done.wait(DEADLINE)
    monitor.stop()
    assert handler.calls.qsize() == 2


def test_a_failing_handler_is_logged_once_and_called_again(scope, caplog):
    handler = Recorder({"w": "w"}, action=lambda _: 1 / 0)
    with caplog.at_level(logging.ERROR), FetchHandlerMonitor(scope, handler):
        for _ in range(3):
            handler.next_call()
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


def test_the_default_handler_prints_first_elements(capsys):
    FetchHandler({}).handler({"m": np.ones((2, 2)), "s": np.array(3), "e": np.zeros(0), "n": None})
    assert capsys.readouterr().out == "m[0]: 1.0 s[0]: 3\n"


@pytest.mark.parametrize("period", [0, -1, float("nan"), float("inf"), "1", True, None])
def test_a_bad_period_is_refused(period):
    with pytest.raises(ValueError, match="period_secs"):
        FetchHandler({}, period)
