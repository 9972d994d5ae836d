"""Stops the command before a system call that would change a file outside its private folders."""

import os
import re
import signal
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from trainconform.audit.plan import OUT
from trainconform.audit.record.folder_copy import FolderCopy
from trainconform.errors import UsageError
from trainconform.faults import state, strace
from trainconform.faults.state import is_under
from trainconform.faults.strace import SystemCall

_SHARED_TEMPORARY = ("/tmp", "/var/tmp")
_SHARED_MEMORY = "/dev/shm"
_MAX_LINKS = 40
# Where libraries keep downloads, compiled kernels and settings. Not all of ~/.cache: jobs save there too.
_CACHES = (
    *("huggingface", "torch", "torch_extensions", "matplotlib", "fontconfig", "wandb", "jax", "keras"),
    *("paddle", "tensorflow", "nvidia", "numba", "uv", "pip", "pyright", "deepspeed", "flashinfer"),
)
_HOME_FOLDERS = (".nv", ".triton", ".cupy", ".keras", ".config/matplotlib", ".config/wandb")
_CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "KERAS_HOME"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR", "MPLCONFIGDIR"),
    *("JAX_COMPILATION_CACHE_DIR", "NUMBA_CACHE_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"),
)


class _Change(NamedTuple):
    path: str
    follow: bool = False
    """Whether the call follows a symlink at the end of the path."""
    creates: bool = False
    empties: bool = False


def library_caches() -> list[Path]:
    home = Path(os.environ.get("HOME", "/"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    named = [Path(os.environ[each]) for each in _CACHE_VARIABLES if os.path.isabs(os.environ.get(each, ""))]  # noqa: PTH117
    return [*(cache / each for each in _CACHES), *(home / each for each in _HOME_FOLDERS), *named]


class WriteGuard:
    """The recorder shows it each call while the caller is paused, before the kernel acts on it."""

    def __init__(self, copy: FolderCopy, allowed: Sequence[Path], may_stage: bool = False) -> None:
        """With `may_stage`, a run may make a file of any new name in a shared temporary folder."""
        self._may_stage = may_stage
        self._copy, self._root = copy, str(copy.root)
        self.temporary = self._root
        self._allowed = [os.path.realpath(each) for each in [*allowed, *library_caches()]]
        self._created: list[str] = []
        """What the run made for itself in a shared temporary folder."""
        self._older_shared_memory = set(Path(_SHARED_MEMORY).glob("*"))

    def clean_up(self) -> None:
        """A run that was killed could not."""
        for path in map(Path, self._created):
            with suppress(OSError):
                state.remove(path) if path.is_dir() else path.unlink()
        self._created.clear()

    def check(self, call: SystemCall) -> None:
        try:
            changes = list(self._changes(call))
            paths = [self._resolved(each, call) for each in changes]
        except FileNotFoundError:
            return  # the caller or its folder is gone, so the call fails
        except OSError as error:
            _kill(call)
            raise UsageError(f"cannot copy a file that the command changes: {error}") from None
        for change, path in zip(changes, paths, strict=True):
            if not self._is_allowed(path, change, call):
                _kill(call)
                raise UsageError(self._refusal(path))

    def _changes(self, call: SystemCall) -> Iterator[_Change]:
        paths, flags = call.paths(), call.text
        if call.name in strace.OPENS and paths:
            if call.name == "creat" or re.search("O_WRONLY|O_RDWR|O_CREAT|O_TRUNC", flags):
                creates, empties = (call.name == "creat" or flag in flags for flag in ("O_CREAT", "O_TRUNC"))
                if "O_TMPFILE" not in flags:
                    yield _Change(paths[0], not re.search("O_EXCL|O_NOFOLLOW", flags), creates, empties)
            elif (name := strace.as_spelled(paths[0])).startswith(f"{self._root}/"):
                self._copy.note_read(name[len(self._root) + 1 :])
        elif call.name in strace.RENAMES + strace.LINKS and paths:
            # A hard link would let a later write reach its source.
            if not call.name.startswith("symlink"):
                yield _Change(paths[0], follow="AT_SYMLINK_FOLLOW" in flags)
            yield _Change(paths[-1], creates=True)
        elif call.name in strace.MKDIRS + strace.REMOVALS:
            yield from (_Change(path, creates=call.name in strace.MKDIRS) for path in paths)
        elif call.name in ("truncate", "utimensat", *strace.MODE_CHANGES):
            yield from (_Change(path, follow="AT_SYMLINK_NOFOLLOW" not in flags) for path in paths)

    def _resolved(self, change: _Change, call: SystemCall) -> str:
        """The path that the kernel will reach, once the copy has replaced its own links on the way."""
        pending, reached, links = change.path.split("/"), "", 0
        while pending and links < _MAX_LINKS:
            part = pending.pop(0)
            if part in ("", ".", ".."):
                reached = reached.rpartition("/")[0] if part == ".." else reached
                continue
            here, is_last = f"{reached}/{part}", not any(pending)
            if here.startswith(f"{self._root}/"):
                name = here[len(self._root) + 1 :]
                if not is_last:
                    self._copy.open_folder(name)
                elif not (call.name in strace.MKDIRS and os.path.lexists(here)):
                    self._copy.before_change(name, change.follow, keep_content=not change.empties)
            if os.path.islink(here) and (change.follow or not is_last):  # noqa: PTH114
                target, links = os.readlink(here), links + 1  # noqa: PTH115
                target = str(call.thread) if here in ("/proc/self", "/proc/thread-self") else target
                if here.startswith("/proc/") and re.fullmatch(r"\w+:.*", target):
                    return here  # a pipe or a socket
                pending[:0], reached = target.split("/"), "" if target.startswith("/") else reached
            else:
                reached = here
        return reached or "/"

    def _is_allowed(self, path: str, change: _Change, call: SystemCall) -> bool:
        if any(
            is_under(path, each)
            for each in [self._root, self.temporary, "/proc", *self._allowed, *self._created]
        ):
            return True
        try:
            mode = os.lstat(path).st_mode
        except OSError:
            return self._may_create(path, change, call)
        # A warm process made it as it imported a library, as OpenMP does, or a killed one left it.
        if path.rpartition("/")[0] == _SHARED_MEMORY and stat.S_ISREG(mode):
            return Path(path) not in self._older_shared_memory or "/__KMP_REGISTERED_LIB_" in path
        is_stream = not (stat.S_ISREG(mode) or stat.S_ISDIR(mode) or stat.S_ISLNK(mode))
        return call.name in strace.MKDIRS or (
            call.name in strace.OPENS and (is_stream or "O_EXCL" in call.text)
        )

    def _may_create(self, path: str, change: _Change, call: SystemCall) -> bool:
        folder = path.rpartition("/")[0] or "/"
        if not change.creates or not os.path.isdir(folder):  # noqa: PTH112
            return True  # the call fails
        if call.name in strace.MKDIRS and any(is_under(each, path) for each in self._allowed):
            return True
        if "/__pycache__" in path and not is_under(path, str(self._copy.original)):
            return True
        # As mkstemp and mkdtemp do, and as shared memory and semaphores are made.
        is_private = "O_EXCL" in call.text or (call.name in strace.MKDIRS and ", 0700" in call.text)
        if folder == _SHARED_MEMORY or (folder in _SHARED_TEMPORARY and (is_private or self._may_stage)):
            self._created.append(path)
            return True
        return False

    def _refusal(self, path: str) -> str:
        shown = self._copy.in_original(path)
        where = "outside the current folder"
        if is_under(shown, str(self._copy.original)):
            where = "by a path that does not lead into the audit's private copy of the current folder"
        return (
            f"the command was stopped before it wrote to {shown}, {where}. Nothing there was changed. "
            f"If it saves there, give it a relative path or {OUT} instead. If that is only a cache or a log, "
            "give --allow-write with its folder"
        )


def _kill(call: SystemCall) -> None:
    """The kernel skips the call of a process that is killed while it is paused."""
    with suppress(ProcessLookupError):
        os.kill(call.thread, signal.SIGKILL)
