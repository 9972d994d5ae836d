"""A conformance suite for ML training runtimes.

Public: `suite`, `audit_suite`, the package `trainconform.backend`, and the command line. The rest may change.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

__all__ = ["audit_suite", "suite"]


def suite(
    backend: str,
    *,
    select: str | Sequence[str] = (),
    level: str | Sequence[str] = (),
    device: str = "cpu",
    known: str | Path | None = None,
    patience: float | None = None,
    require_all: bool = False,
    store: str | None = None,
) -> Callable[..., None]:
    """A pytest test with one case for each clause: `test_conformance = suite("pkg:Backend")`.

    The arguments are those of `trainconform run`.
    """
    # Every child imports this package, and none of them needs pytest.
    from trainconform.pytest_suite import make_test
    from trainconform.settings import Settings

    return make_test(Settings.checked(backend, select, level, device, known, patience, require_all, store))


def audit_suite(command: str | Sequence[str] = (), **options: object) -> Callable[..., None]:
    """A pytest test with one case for each clause of an audit: `test_audit = audit_suite("python train.py")`.

    The options are those of `trainconform audit`, such as `resume_args="--resume {latest}"`. It runs in
    pytest's root folder, whose pyproject.toml may give the command and the options instead.
    """
    from trainconform.pytest_audit import make_test

    return make_test(command, options)
