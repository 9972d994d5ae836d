from frameworks import page
from frameworks.expected import EXPECTED


def test_the_frameworks_page_is_current():
    text = page.PAGE.read_text()
    assert page.GENERATED.findall(text) == ["summary", *EXPECTED, "lightning_s3", "fsdp_s3", "history"]
    assert text == page.current_page(), "run: PYTHONPATH=tests python -m frameworks.page"
