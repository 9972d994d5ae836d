"""The manual's example runs, and passes its own check."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[3] / "docs" / "reference-models.md"


def test_the_example_learns():
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    variables = {}
    exec(code, variables)
    assert variables["accuracy"] > 0.95
