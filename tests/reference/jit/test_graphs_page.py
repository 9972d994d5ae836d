import re
from pathlib import Path


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "graphs.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert (tmp_path / "model.trainref").exists()
