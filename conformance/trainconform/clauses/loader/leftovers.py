"""Finds what a loader left behind: processes, threads and shared-memory files. Linux only.

Other programs use shared memory too. A file is charged to the loader only if one of its processes was
seen to open or map it, or if its name holds such a process's id.
"""

import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import Any

import psutil

from trainconform.harness import processes, shared_memory


def _living_threads() -> set[threading.Thread]:
    """Python lists a native thread that has called into it, such as a driver's, even after its end."""
    return {
        thread for thread in threading.enumerate() if Path(f"/proc/self/task/{thread.native_id}").exists()
    }


class Leftovers:
    """Compares with the moment when it was made."""

    def __init__(self) -> None:
        processes.adopt_orphans()
        self.excuse_what_is_there()
        # A file, so that forks can write to it.
        self._ledger = os.open("leftovers", os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_TRUNC)
        sys.addaudithook(self._on_audit)

    def excuse_what_is_there(self) -> None:
        """Compare with this moment instead: what a device's start made is not the loader's."""
        self._processes = processes.living_descendants()
        self._threads = _living_threads()
        self._files = shared_memory.present()

    def _record(self, word: object) -> None:
        os.write(self._ledger, f"{word}\n".encode(errors="replace"))

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "mmap.__new__" and arguments[0] >= 0:
            with contextlib.suppress(OSError):
                self._record(Path(f"/proc/self/fd/{arguments[0]}").readlink())
        elif event == "open" and str(arguments[0]).startswith(str(shared_memory.FOLDER)):
            self._record(arguments[0])

    def observe(self) -> None:
        """Call while the loader is at work, to learn which processes and files are its own."""
        for process in [psutil.Process(), *processes.living_descendants()]:
            self._record(process.pid)
            with contextlib.suppress(psutil.Error):
                opened = [file.path for file in process.open_files()]
                for path in opened + [mapping.path for mapping in process.memory_maps()]:
                    if path.startswith(str(shared_memory.FOLDER)):
                        self._record(path)

    def files(self) -> list[Path]:
        seen = set(os.pread(self._ledger, os.fstat(self._ledger).st_size, 0).decode().splitlines())
        new = shared_memory.present() - self._files
        return [path for path in new if str(path) in seen or shared_memory.is_named_after(path, seen)]

    def describe(self) -> str:
        """Empty if nothing is left."""
        counts = {
            "processes": len(processes.living_descendants() - self._processes),
            "threads": len(_living_threads() - self._threads),
            "shared-memory files": len(self.files()),
        }
        return ", ".join(f"{kind}: {count}" for kind, count in counts.items() if count)

    def sweep(self) -> None:
        """End what is left, and remove its files, which would hold memory until the next boot."""
        processes.end_descendants()
        shared_memory.remove(self.files())
