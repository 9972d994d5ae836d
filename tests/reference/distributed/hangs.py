"""Ways in which a rank hangs or is slow, for the scripts of test_hangs.py."""

import ctypes
import os
import signal
import threading
import time

from trainref.distributed import watchdog
from trainref.distributed.environment import current_group

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it


def sleeps():
    time.sleep(999)


def spins():
    while True:
        pass


def holds_the_gil():
    ctypes.PyDLL(None).sleep(999)


def freezes():
    os.kill(os.getpid(), signal.SIGSTOP)


def until_others_have_waited(seconds, action=lambda: time.sleep(0.01)):
    """Be late by that much, counted from the first roll call that reaches this rank."""
    dog = current_group()._watchdog
    dog._progress.forget()
    while dog._progress._calls is None:
        action()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        action()


def signal_in(seconds, number):
    """Send it to this rank, that long into its next long wait."""

    def send():
        dog = current_group()._watchdog
        while (watched := dog._watched) is None or watched.wait is not dog.wait or watched.seconds < seconds:
            time.sleep(0.02)
        os.kill(os.getpid(), number)

    threading.Thread(target=send, daemon=True).start()


def report_after(seconds):
    watchdog.FIRST_REPORT = seconds
