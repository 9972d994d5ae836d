"""The module that `trainconform bench` has pytest collect. The runner supplies `group` and `measure`."""

from collections.abc import Callable
from typing import Any


def test_group(group: str, measure: Callable[[str, Any], None], benchmark: Any) -> None:
    measure(group, benchmark)
