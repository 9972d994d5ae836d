"""A monitor that calls at once and then each period, and raises its handler's error from stop()."""

import logging
import threading

from trainconform.backend import MonitorPart


class Ticker:
    def __init__(self, store, variables, period, handler):
        self.store, self.variables, self.period, self.handler = store, variables, period, handler
        self.thread = self.error = None

    def start(self):
        self.stopping = threading.Event()
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def run(self):
        try:
            self.handler(self.fetch())
            while not self.wait():
                self.handler(self.fetch())
        except Exception as error:
            self.error = error

    def wait(self):
        return self.stopping.wait(self.period)

    def fetch(self):
        with self.store.lock:
            return {key: self.look_up(name) for key, name in self.variables.items()}

    def look_up(self, name):
        if name not in self.store.values:
            logging.warning("there is no variable %s", name)
            return None
        return self.store.values[name].copy()

    def stop(self):
        self.stopping.set()
        if self.thread is not threading.current_thread():
            self.thread.join()
        if self.error:
            raise self.error


class PlainMonitor(MonitorPart):
    ticker = Ticker

    def __init__(self):
        self.values = {}
        self.lock = threading.Lock()

    def set(self, name, value):
        with self.lock:
            self.values[name] = value.copy()

    def watch(self, variables, period, handler):
        return self.ticker(self, variables, period, handler)

    def count(self, first, keep_going):
        self.values.update(first)
        while keep_going():
            with self.lock:
                for value in self.values.values():
                    value += 1
