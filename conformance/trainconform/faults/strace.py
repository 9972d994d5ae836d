"""What strace can do on this machine, and what it prints."""

import functools
import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

OPENS = ("open", "openat", "openat2", "creat")
WRITES = ("write", "writev", "pwrite64", "pwritev", "pwritev2", "sendfile", "copy_file_range", "splice")
RESIZES = ("ftruncate", "truncate", "fallocate")
RENAMES = ("rename", "renameat", "renameat2")
LINKS = ("link", "linkat", "symlink", "symlinkat")
MKDIRS = ("mkdir", "mkdirat")
REMOVALS = ("unlink", "unlinkat", "rmdir")
SYNCS = ("fsync", "fdatasync", "sync", "syncfs", "msync")
MODE_CHANGES = ("chmod", "fchmodat")
ASYNC_IO_SETUPS = ("io_uring_setup", "io_setup")
TRACED = (
    *(*OPENS, *WRITES, *RESIZES, *RENAMES, *LINKS, *MKDIRS, *REMOVALS, *SYNCS, *ASYNC_IO_SETUPS),
    *(*MODE_CHANGES, "readlink", "readlinkat", "utimensat", "execve"),
)

# With -xx every byte of a name is in hex, so no argument holds a comma or a quote of the user's.
FORMAT = ("-xx", "-s0")
_CALL = re.compile(r"(\w+)\((.*)\)\s+= (-1|\?|\w+)(.*)")
_UNFINISHED = "<unfinished ...>"
_COMMA = re.compile(r",\s*")
_OWN_PROC = re.compile(r"^/proc/self/")
_HANDLE = re.compile(r"/proc/\d+/(cwd|fd/\d+)")


@dataclass(frozen=True)
class SystemCall:
    name: str
    thread: int
    ordinal: int
    """Its number among its thread's calls of that name, as strace counts for `when=`."""
    text: str
    """Its arguments."""
    result: int = 0
    error: str = ""
    """Such as ENOSPC."""
    injected: bool = False

    @property
    def arguments(self) -> list[str]:
        return self.text.split(", ")

    def handle(self, descriptor: int | str) -> str:
        """The /proc path of the caller's file descriptor. It is valid while the caller is paused."""
        return f"/proc/{self.thread}/" + ("cwd" if descriptor == "AT_FDCWD" else f"fd/{descriptor}")

    def paths(self) -> list[str]:
        """Its path arguments, in a form that we can open while the caller is paused."""
        paths, arguments = [], self.arguments
        has_folders = self.name.endswith(("at", "at2")) and self.name != "creat"
        for at, argument in enumerate(arguments):
            if argument.startswith('"'):
                path = os.fsdecode(bytes.fromhex(argument.rstrip(".").strip('"').replace("\\x", "")))
                path = _OWN_PROC.sub(f"/proc/{self.thread}/", path)
                start = self.handle(arguments[at - 1] if has_folders and at else "AT_FDCWD")
                paths.append(path if path.startswith("/") else f"{start}/{path}")
        return paths


class TraceReader:
    """Reads a trace line by line."""

    def __init__(self, main_thread: int = 0) -> None:
        self.main_thread = main_thread
        self.counts: Counter[tuple[int, str]] = Counter()
        self._unfinished: dict[int, str] = {}

    def read(self, line: str) -> SystemCall | None:
        """The call that returns in this line, if any."""
        thread, text = self._split(line)
        if text.endswith(_UNFINISHED):
            self._unfinished[thread] = text.removesuffix(_UNFINISHED).rstrip()
            return None
        if text.startswith(("<...", "+++")):
            text = self._unfinished.pop(thread, "") + text.partition("resumed>")[2]
        if not (match := _CALL.fullmatch(text)):
            return None
        name, arguments, returned, rest = match.groups()
        self.counts[thread, name] += 1
        failed = returned in ("-1", "?")
        result, error = (0, (rest.split() or ["?"])[0]) if failed else (int(returned, 0), "")
        arguments = _COMMA.sub(", ", arguments)
        return SystemCall(
            name, thread, self.counts[thread, name], arguments, result, error, "INJECTED" in rest
        )

    def in_flight(self, partial_line: str = "") -> list[SystemCall]:
        """The calls that have begun and not returned. Their effects may show already."""
        begun = [*self._unfinished.items(), *([self._split(partial_line)] if partial_line else [])]
        return [
            SystemCall(text.partition("(")[0], thread, 0, text.partition("(")[2].rstrip(", "))
            for thread, text in begun
        ]

    def _split(self, line: str) -> tuple[int, str]:
        # A trace of the main thread alone does not name it.
        if not line[:1].isdecimal():
            return self.main_thread, line.strip()
        thread, _, text = line.partition(" ")
        self.main_thread = self.main_thread or int(thread)
        return int(thread), text.strip()


def as_spelled(path: str) -> str:
    """One of a call's `paths` as an absolute path, with no symlink that the caller named followed."""
    start = _HANDLE.match(path)
    return os.path.normpath(f"{Path(start[0]).readlink()}{path[start.end() :]}" if start else path)


def call_set(names: Iterable[str]) -> str:
    # Not every architecture has every call.
    return ",".join(f"?{name}" for name in names)


@functools.cache
def why_unavailable() -> str:
    """Why strace cannot be used, or "" if it can."""
    if shutil.which("strace") is None:
        return "strace is not installed (apt install strace)"
    if error := _error_with("-f", *FORMAT, "-e", f"trace={call_set(TRACED)}", "-e", "inject=sync:error=EIO"):
        return f"strace does not work here ({error}); install a newer one, and allow ptrace"
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > 1 and os.geteuid() != 0:
        return "strace may not attach to a process here (set kernel.yama.ptrace_scope to 1)"
    return ""


@functools.cache
def filter_options() -> list[str]:
    """Without the filter, which came with strace 5.3, PyTorch takes three times as long to import."""
    return [] if _error_with("-f", "--seccomp-bpf", "-e", "trace=sync") else ["--seccomp-bpf"]


def _error_with(*options: str) -> str:
    trial = subprocess.run(["strace", "-o", os.devnull, *options, "true"], capture_output=True, text=True)
    return (" ".join(trial.stderr.split())[-200:] or f"status {trial.returncode}") if trial.returncode else ""
