"""Writes reports. A bad path is found before the run, and a failed write leaves the earlier report whole."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trainconform.errors import UsageError


def check_destinations(paths: Sequence[Path], inputs: Sequence[Path]) -> None:
    real = [os.path.realpath(path) for path in (*paths, *inputs)]
    for path, target in zip(paths, map(Path, real), strict=False):
        with _naming(path):
            with suppress(FileNotFoundError, NotADirectoryError):
                target.lstat()  # since Python 3.14, the calls below hide errors, such as too long a name
            problems = {
                "it is a folder": target.is_dir(),
                "its folder does not exist": not target.parent.is_dir(),
                "it is a loop of symbolic links": target.is_symlink(),
                "it is read-only": path.exists() and not os.access(path, os.W_OK),
                "its folder is read-only": not (_is_stream(path) or os.access(target.parent, os.W_OK)),
                "another argument names that file": not _is_stream(path) and real.count(str(target)) > 1,
            }
        if found := [problem for problem, holds in problems.items() if holds]:
            raise UsageError(f"cannot write the report to {path}: {found[0]}")


def write(path: Path, text: str) -> None:
    with _naming(path):
        if _is_stream(path):
            with path.open("a", encoding="utf-8") as stream:
                stream.write(text)
            return
        target = path.resolve()
        temporary = target.with_name(f".trainconform-{os.urandom(4).hex()}")
        try:
            temporary.write_text(text, encoding="utf-8")
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write the report to {path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    """A pipe or a device must not be replaced, nor a file that is reached as /dev/stdout."""
    return path.exists() and (not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/")))
