"""Finds what a loader left behind: processes, threads and shared-memory files. Linux only.

Other programs use shared memory too. A file counts as the loader's only if one of its processes was
seen to open or map it, or if its name holds such a process's id.
"""

import contextlib
import os
import sys
import threading
from multiprocessing import forkserver, resource_tracker
from pathlib import Path
from typing import Any

import psutil

from trainconform.harness import processes, shared_memory


def _living_threads() -> set[threading.Thread]:
    """`threading` keeps listing a native thread that called into Python, even after it has exited."""
    return {
        thread for thread in threading.enumerate() if Path(f"/proc/self/task/{thread.native_id}").exists()
    }


def _multiprocessing_helpers() -> set[int]:
    """The pids of this process's fork server and resource tracker, which all its loaders share.

    The command line would not do: workers that the fork server starts have the same one.
    """
    server, tracker = vars(forkserver._forkserver), vars(resource_tracker._resource_tracker)
    return {server["_forkserver_pid"], tracker["_pid"]} - {None}


class LeakDetector:
    """Finds what is new since it was created."""

    def __init__(self) -> None:
        processes.adopt_orphans()
        self.reset_baseline()
        # A file, so that forks can write to it.
        self._log = os.open("leftovers", os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_TRUNC)
        sys.addaudithook(self._on_audit)

    def reset_baseline(self) -> None:
        """Ignores what exists by now, such as the threads that starting a device created."""
        self._processes = processes.living_descendants()
        self._threads = _living_threads()
        self._files = shared_memory.present()

    def _record(self, line: object) -> None:
        os.write(self._log, f"{line}\n".encode(errors="replace"))

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "mmap.__new__" and arguments[0] >= 0:
            with contextlib.suppress(OSError):
                self._record(Path(f"/proc/self/fd/{arguments[0]}").readlink())
        elif event == "open" and str(arguments[0]).startswith(str(shared_memory.FOLDER)):
            self._record(arguments[0])

    def observe(self) -> None:
        """Call while the loader is at work, to learn which processes and files are its own."""
        for pid in _multiprocessing_helpers():
            self._record(f"helper {pid}")
        for process in [psutil.Process(), *processes.living_descendants()]:
            self._record(process.pid)
            with contextlib.suppress(psutil.Error):
                opened = [file.path for file in process.open_files()]
                for path in opened + [mapping.path for mapping in process.memory_maps()]:
                    if path.startswith(str(shared_memory.FOLDER)):
                        self._record(path)

    def _recorded(self) -> set[str]:
        return set(os.pread(self._log, os.fstat(self._log).st_size, 0).decode().splitlines())

    def _leaked_processes(self) -> list[psutil.Process]:
        seen, helpers = self._recorded(), _multiprocessing_helpers()
        new = processes.living_descendants() - self._processes
        return [each for each in new if each.pid not in helpers and f"helper {each.pid}" not in seen]

    def _leaked_files(self) -> list[Path]:
        seen = self._recorded()
        new = shared_memory.present() - self._files
        return [path for path in new if str(path) in seen or shared_memory.is_named_after(path, seen)]

    def describe(self) -> str:
        """Empty if nothing is left."""
        counts = {
            "processes": len(self._leaked_processes()),
            "threads": len(_living_threads() - self._threads),
            "shared-memory files": len(self._leaked_files()),
        }
        return ", ".join(f"{kind}: {count}" for kind, count in counts.items() if count)

    def clean_up(self) -> None:
        """Kills leaked processes and removes leaked files, which would hold memory until a reboot."""
        processes.end_descendants()
        shared_memory.remove(self._leaked_files())
