"""Attaches strace to this process for a while, and reads what strace prints."""

import functools
import os
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from trainconform.backend import NotRun
from trainconform.harness import processes

OPENS = ("open", "openat", "openat2", "creat")
WRITES = ("write", "writev", "pwrite64", "pwritev", "pwritev2", "ftruncate", "truncate", "fallocate")
COPIES = ("sendfile", "copy_file_range", "splice")
RENAMES = ("rename", "renameat", "renameat2")
LINKS = ("link", "linkat", "symlink", "symlinkat")
MKDIRS = ("mkdir", "mkdirat")
REMOVALS = ("unlink", "unlinkat", "rmdir")
SYNCS = ("fsync", "fdatasync", "sync", "syncfs")
TRACED = (*OPENS, *WRITES, *COPIES, *RENAMES, *LINKS, *MKDIRS, *REMOVALS, *SYNCS, "close")

_CALL = re.compile(r"(\w+)\((.*)\)\s+= (-?\d+|\?)(.*)")
# With -xx, strace writes every byte of a name in hex: <name> for a descriptor, and "name" for an argument.
_NAME = re.compile(r'<((?:\\x\w\w)+)>|"((?:\\x\w\w)+)"')
_CURRENT_FOLDER = re.compile(r"AT_FDCWD<[^>]+>")


@dataclass(frozen=True)
class Call:
    name: str
    ordinal: int
    """Its number among its thread's calls of that name, as strace counts for `when=`."""
    paths: tuple[Path, ...]
    """Absolute; the one that is changed comes last."""
    arguments: str
    failed: bool
    injected: bool
    by_main_thread: bool
    thread: int = 0
    error: str = ""
    """Such as ENOSPC."""
    opened: Path | None = None
    """What an open reached, with symbolic links resolved."""

    @property
    def opens_to_write(self) -> bool:
        return self.name in OPENS and (
            self.name == "creat" or bool(re.search("O_WRONLY|O_RDWR", self.arguments))
        )


@functools.cache
def why_unavailable() -> str:
    """Empty if strace works here."""
    if shutil.which("strace") is None:
        return "strace is not installed (apt install strace)"
    command = ["strace", "-o", os.devnull, "-e", "inject=sync:signal=CONT", "true"]
    trial = subprocess.run(command, capture_output=True, text=True)
    if trial.returncode:
        return f"strace does not work here: {' '.join(trial.stderr.split())[-200:]}"
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    if scope.exists() and int(scope.read_text()) > 1 and os.geteuid() != 0:
        return "strace may not attach to a process here (kernel.yama.ptrace_scope is above 1)"
    return ""


def call_set(names: Iterable[str]) -> str:
    # Not every architecture has every call.
    return ",".join(f"?{name}" for name in names)


@contextmanager
def attached(
    output: IO[bytes], inject: str = "", main_thread_only: bool = False, only_path: Path | None = None
) -> Iterator[None]:
    """Trace all our threads and new children. `inject` is strace's tampering rule, for each one alike."""
    processes.allow_tracing()
    command = ["strace", "-y", "-xx", "-s0", "-o", "/dev/stdout", "-e", f"trace={call_set(TRACED)}"]
    command += [] if main_thread_only else ["-f"]
    command += ["-P", str(only_path)] if only_path else []
    command += ["-e", f"inject={inject}"] if inject else []
    with subprocess.Popen(
        [*command, "-p", str(os.getpid())], stdout=output, stderr=subprocess.PIPE
    ) as tracer:
        assert tracer.stderr is not None
        greeting = tracer.stderr.readline().decode(errors="replace").strip()
        try:
            if "attached" not in greeting:
                raise NotRun(f"strace could not attach: {greeting}")
            yield
        finally:
            tracer.terminate()
            tracer.stderr.read()


def parse(trace: str, cwd: Path, pid: int = 0) -> list[Call]:
    """The calls, in the order in which they returned."""
    return [call for call in map(Reader(cwd, pid).read, trace.splitlines()) if call]


class Reader:
    """Reads a trace line by line."""

    def __init__(self, cwd: Path, pid: int = 0) -> None:
        self._pid = str(pid)
        self._latest_cwd = cwd
        self._cwds: dict[str, Path] = {}
        self._unfinished: dict[str, str] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def read(self, line: str) -> Call | None:
        """The call that returns in this line, if any."""
        # A trace of the main thread alone does not name it.
        thread, _, text = line.partition(" ") if line[:1].isdecimal() else (self._pid, "", line)
        text = text.strip()
        if text.endswith("<unfinished ...>"):
            self._unfinished[thread] = text.removesuffix("<unfinished ...>")
            return None
        if text.startswith("<..."):
            text = self._unfinished.pop(thread, "") + text.partition("resumed>")[2]
        if not (match := _CALL.fullmatch(text)):
            return None
        name, arguments, returned, rest = match.groups()
        self._counts[thread, name] += 1
        failed, cwd = not returned.isdecimal(), self._cwds.get(thread, self._latest_cwd)
        paths = _paths(name, arguments, cwd)
        # Calls such as rename() do not say what a relative path starts from, but their neighbours do.
        shown = _CURRENT_FOLDER.match(arguments)
        if current := _paths("", shown[0], cwd) if shown else paths if "chdir" in name and not failed else ():
            self._cwds[thread] = self._latest_cwd = current[0]
        return Call(
            name,
            self._counts[thread, name],
            paths,
            arguments,
            failed,
            injected="INJECTED" in rest,
            by_main_thread=thread == self._pid,
            thread=int(thread),
            error=rest.split()[0] if failed and rest.strip() else "",
            opened=next(iter(_paths("", rest, cwd)), None),
        )


def _paths(name: str, arguments: str, cwd: Path) -> tuple[Path, ...]:
    paths: list[Path] = []
    after_descriptor = False
    for descriptor, argument in _NAME.findall(arguments):
        path = Path(os.fsdecode(bytes.fromhex((descriptor or argument).replace("\\x", ""))))
        if argument:
            path = Path(os.path.normpath((paths.pop() if after_descriptor else cwd) / path))
        paths.append(path)
        after_descriptor = bool(descriptor)
    # Alone among these calls, sendfile names its destination first.
    return tuple(reversed(paths) if name == "sendfile" else paths)
