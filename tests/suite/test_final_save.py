from pathlib import Path

import pytest

from verdicts import judge_all


@pytest.mark.slow
def test_a_save_at_the_end_leaves_a_restart_to_compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    (result,) = judge_all("saves_at_the_end:Backend", "snapshot.async-isolated")
    assert result.outcome == "pass", result.message
