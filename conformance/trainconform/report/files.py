"""Writes reports so that a bad path is found before the run, and an earlier report is never half lost."""

import os
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trainconform.errors import UsageError


def check_destinations(paths: Sequence[Path], inputs: Sequence[Path]) -> None:
    taken = [_real(path) for path in inputs]
    for path in paths:
        with _explaining(path):
            if path.is_dir():
                raise UsageError(f"cannot write the report to {path}: it is a folder")
            if path.exists() and not os.access(path, os.W_OK):
                raise UsageError(f"cannot write the report to {path}: the file is read-only")
            if _is_stream(path):
                continue
            if _real(path) in taken:
                raise UsageError(f"cannot write the report to {path}: another argument names that file")
            if not _real(path).parent.exists():
                raise UsageError(f"cannot write the report to {path}: its folder does not exist")
            if _real(path).is_symlink():
                raise UsageError(f"cannot write the report to {path}: it is a loop of symbolic links")
            taken.append(_real(path))
            with _draft_beside(_real(path)) as draft:
                draft.touch()


def write(path: Path, text: str) -> None:
    with _explaining(path):
        if _is_stream(path):
            with path.open("a", encoding="utf-8") as stream:
                stream.write(text)
            return
        with _draft_beside(_real(path)) as draft:
            draft.write_text(text, encoding="utf-8")
            draft.replace(_real(path))


def _real(path: Path) -> Path:
    """Unlike `resolve`, it raises nothing for a loop of links."""
    return Path(os.path.realpath(path))


def _is_stream(path: Path) -> bool:
    """A pipe or a device must not be replaced; nor must a file that is reached as /dev/stdout."""
    return path.exists() and (not path.is_file() or str(path).startswith(("/dev/std", "/dev/fd/")))


@contextmanager
def _draft_beside(path: Path) -> Iterator[Path]:
    draft = path.with_name(f".trainconform-{secrets.token_hex(4)}")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write the report to {path}: {error.strerror}") from None
