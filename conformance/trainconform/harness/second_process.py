"""A second process for a scenario that needs one, with a device of its own."""

import os
import pickle
from collections.abc import Callable
from typing import NoReturn, TypeVar

from trainconform.harness import child, processes
from trainconform.harness.verdict import Crash

T = TypeVar("T")


class SecondProcess:
    """A fork that calls `set_up`, waits for its trigger, and exits with the status that `act` returns.

    Make it before this process starts its device: a later fork could not use one.
    """

    def __init__(self, set_up: Callable[[], T], act: Callable[[T], int]) -> None:
        trigger, self._trigger = os.pipe()
        self._answer, answer = os.pipe()
        child.flush_output()
        self.pid = os.fork()
        if self.pid == 0:
            os.close(self._trigger)
            _live(set_up, act, trigger, answer)
        os.close(trigger)
        os.close(answer)

    def wait_until_ready(self) -> None:
        """Raises what `set_up` raised. Call it outside `under_test`, since a start may take long."""
        with os.fdopen(self._answer, "rb") as answer:
            try:
                failure = pickle.load(answer)
            except EOFError:
                fate = processes.describe_exit(self.wait())
                raise Crash(f"a second process {fate} (outside the operation under test)") from None
        if failure is not None:
            raise failure

    def trigger(self) -> None:
        os.write(self._trigger, b".")

    def has_ended(self) -> bool:
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def wait(self) -> int:
        """Its exit status, or minus the signal that ended it."""
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _live(set_up: Callable[[], T], act: Callable[[T], int], trigger: int, answer: int) -> NoReturn:
    status = 1
    try:
        try:
            ready = set_up()
        except BaseException as error:
            os.write(answer, pickle.dumps(child.as_plain_failure(error)))
            raise
        os.write(answer, pickle.dumps(None))
        if os.read(trigger, 1):
            status = act(ready)
    finally:
        os._exit(status)
