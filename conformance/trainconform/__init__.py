"""A conformance suite for ML training runtimes.

Public: `suite`, the package `trainconform.backend`, and the command line. The rest may change.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

__all__ = ["suite"]


def suite(
    backend: str,
    *,
    select: str | Sequence[str] = (),
    level: str | Sequence[str] = (),
    device: str = "cpu",
    known: str | Path | None = None,
    patience: float | None = None,
    require_all: bool = False,
) -> Callable[..., None]:
    """A pytest test with one case for each clause: `test_conformance = suite("pkg:Backend")`.

    The arguments are those of `trainconform run`.
    """
    # Every child imports this package, and none of them needs pytest.
    from trainconform.pytest_suite import make_test
    from trainconform.settings import Settings

    return make_test(Settings.checked(backend, select, level, device, known, patience, require_all))
