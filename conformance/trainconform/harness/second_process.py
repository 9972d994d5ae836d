"""A second process for a scenario that needs one, with a device of its own."""

import os
import pickle
from collections.abc import Callable
from typing import TypeVar

from trainconform.harness import child, processes
from trainconform.harness.verdict import Crash

T = TypeVar("T")


class SecondProcess(processes.Fork):
    """A fork that calls `set_up`, waits for its trigger, and exits with the status that `act` returns.

    Make it before this process starts its device: a later fork could not use one.
    """

    def __init__(self, set_up: Callable[[], T], act: Callable[[T], int]) -> None:
        trigger, self._trigger = os.pipe()
        self._answer, answer = os.pipe()

        def run() -> int:
            os.close(self._trigger)
            try:
                ready = set_up()
            except BaseException as error:
                os.write(answer, pickle.dumps(child.as_plain_failure(error)))
                raise
            os.write(answer, pickle.dumps(None))
            return act(ready) if os.read(trigger, 1) else 1

        super().__init__(run)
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
