"""Processes that each run the command in a scratch folder of their own, one run at a time."""

import multiprocessing
import os
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from trainconform.audit import states
from trainconform.audit.request import Request
from trainconform.audit.running import Order, Runner
from trainconform.audit.runs import Run
from trainconform.errors import UsageError
from trainconform.harness import processes


class Lane:
    """Make all lanes before any thread. One outlives a killed auditor just long enough to tidy up."""

    def __init__(self, request: Request, folder: Path) -> None:
        self.root = folder / "run"
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(request, folder, theirs)
        )
        self._process.start()
        theirs.close()

    def run(self, order: Order) -> Run:
        self._connection.send(order)
        answer: Run | Exception = self._connection.recv()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def stop(self) -> None:
        with suppress(OSError):
            self._connection.send(None)

    def wait(self) -> None:
        self._process.join()

    def _serve(self, request: Request, folder: Path, connection: Connection) -> None:
        self._connection.close()
        os.setsid()
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        processes.adopt_orphans()
        try:
            runner = Runner(request, folder, connection.fileno())
            while order := connection.recv():
                try:
                    answer: Run | Exception = runner.run(order)
                except OSError as error:
                    answer = UsageError(f"cannot use the scratch folder {folder.parent}: {error}; set TMPDIR")
                except UsageError as error:
                    answer = error
                connection.send(answer)
        except (EOFError, ConnectionError, KeyboardInterrupt):
            pass
        finally:
            states.remove(folder)
            with suppress(OSError):
                folder.parent.rmdir()
