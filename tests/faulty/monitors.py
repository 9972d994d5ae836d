import functools
import logging
import threading
import time

from faulty.registry import fails
from plain import PlainMonitor
from plain.monitor import Ticker


def monitor_fails(clause, evidence):
    return lambda ticker: (
        fails(clause, evidence)(type(ticker.__name__, (PlainMonitor,), {"ticker": ticker})).ticker
    )


@monitor_fails("monitor.periodic", "they end after 1")
class CallsOnce(Ticker):
    def wait(self):
        return True


@monitor_fails("monitor.periodic", "or later")
class RoundsThePeriodDown(Ticker):
    def wait(self):
        return self.stopping.wait(int(self.period) + 0.001)


@monitor_fails("monitor.current-values", "the handler writes to an array")
class HandsOutLiveArrays(Ticker):
    def look_up(self, name):
        return self.store.values[name]


@monitor_fails("monitor.current-values", "values in a later call")
class FetchesOnce(Ticker):
    @functools.cached_property
    def first(self):
        return super().fetch()

    def fetch(self):
        return {key: value.copy() for key, value in self.first.items()}


@monitor_fails("monitor.current-values", "actual: ['a', 'b']")
class UsesVariableNamesAsKeys(Ticker):
    def fetch(self):
        return {name: self.look_up(name) for name in self.variables.values()}


@monitor_fails("monitor.missing-variable", "expected a warning; actual: nothing")
class GivesNoneInSilence(Ticker):
    def look_up(self, name):
        return super().look_up(name) if name in self.store.values else None


@monitor_fails("monitor.missing-variable", "they end after 0")
class DiesOfAMissingVariable(Ticker):
    def look_up(self, name):
        return self.store.values[name].copy()


@monitor_fails("monitor.aliased-keys", "actual: ['second']")
class InvertsTheMapping(Ticker):
    def fetch(self):
        return {key: self.look_up(name) for name, key in {v: k for k, v in self.variables.items()}.items()}


@monitor_fails("monitor.silent-after-stop", "calls after stop() returned")
class CallsOnceMore(Ticker):
    def wait(self):
        stopped = self.stopping.is_set()
        time.sleep(self.period)
        return stopped

    def stop(self):
        self.stopping.set()


@monitor_fails("monitor.silent-after-stop", "it still runs")
class OnlyPauses(Ticker):
    def run(self):
        super().run()
        threading.Event().wait()

    def stop(self):
        self.stopping.set()


@monitor_fails("monitor.silent-after-stop", "it returned first")
class NeverJoins(Ticker):
    def stop(self):
        self.stopping.set()


@monitor_fails("monitor.missing-variable", "expected a warning; actual: nothing")
class WarnsOfSomethingElse(GivesNoneInSilence):
    def start(self):
        logging.warning("this monitor is experimental")
        super().start()


@monitor_fails("monitor.stops-promptly", "it never did")
class SleepsThroughStop(Ticker):
    def wait(self):
        time.sleep(self.period)
        return self.stopping.is_set()


@monitor_fails("monitor.handler-error", "it hung")
class WaitsForItsDeadThread(Ticker):
    def stop(self):
        try:
            super().stop()
        except ValueError:
            threading.Event().wait()


@monitor_fails("monitor.handler-error", "expected the handler's exception")
class SwallowsTheHandlersError(Ticker):
    def stop(self):
        self.stopping.set()
        self.thread.join()


@monitor_fails("monitor.restartable", "threads can only be started once")
class HasOneThread(Ticker):
    def start(self):
        super().start() if self.thread is None else self.thread.start()


@monitor_fails("monitor.restartable", "cannot join current thread")
class JoinsItself(SwallowsTheHandlersError):
    pass


@monitor_fails("monitor.consistent-step", "expected one")
class FetchesWithoutTheLock(Ticker):
    def fetch(self):
        return {key: self.look_up(name) for key, name in self.variables.items()}
