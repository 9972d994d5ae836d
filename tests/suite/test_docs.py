import re

import pytest

from verdicts import TESTS, trainconform

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


@pytest.mark.slow
def test_the_guides_adapter_gets_verdicts(tmp_path):
    (tmp_path / "my_adapter.py").write_text(first_block("docs/adapters.md", "python"))
    done = trainconform("run", "my_adapter:MyBackend", "--select", "loader.*", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "11 pass, 3 unsupported" in done.stdout


def test_the_example_of_known_deviations_is_accepted(tmp_path):
    (tmp_path / "known.toml").write_text(first_block("docs/running.md", "toml"))
    done = trainconform(
        "run", "reference", "--select", "state.buffers", "--known", "known.toml", cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
