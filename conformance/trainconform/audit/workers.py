"""Processes that each run the command in a scratch folder of their own, one run at a time."""

import multiprocessing
import os
import signal
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from trainconform.audit.request import Request
from trainconform.audit.running import CommandRunner
from trainconform.audit.runs import CommandRun, RunSpec
from trainconform.errors import UsageError
from trainconform.faults import state
from trainconform.faults.content import StoreError
from trainconform.harness import processes


class Worker:
    """Make all workers before any thread. One outlives a killed auditor just long enough to tidy up."""

    def __init__(self, request: Request, folder: Path, number: int) -> None:
        self._number = number
        self._connection, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(request, folder, theirs)
        )
        self._process.start()
        theirs.close()

    def run(self, spec: RunSpec) -> CommandRun:
        self._connection.send(spec)
        answer: CommandRun | Exception = self._connection.recv()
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
            with closing(CommandRunner(request, folder, self._number, connection.fileno())) as runner:
                while spec := connection.recv():
                    connection.send(_answer(runner, spec, folder))
        except (EOFError, ConnectionError, KeyboardInterrupt):
            pass
        finally:
            state.remove(folder)
            with suppress(OSError):
                folder.parent.rmdir()


def _answer(runner: CommandRunner, spec: RunSpec, folder: Path) -> CommandRun | Exception:
    try:
        return runner.run(spec)
    except (OSError, StoreError) as error:
        return UsageError(f"cannot use the scratch folder {folder.parent}: {error}; set TMPDIR")
    except UsageError as error:
        return error
