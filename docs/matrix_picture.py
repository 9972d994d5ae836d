"""Draws the README's picture from the page that `tox -m matrix` writes. It needs Playwright and Chromium.

python docs/matrix_picture.py build/matrix.html docs/matrix.png
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.set_viewport_size({"width": 1275, "height": 1110})
    page.goto(Path(sys.argv[1]).resolve().as_uri())
    for box in page.get_by_role("checkbox").all():
        box.set_checked(box.get_attribute("value") in ("core", "known"))
    page.screenshot(path=sys.argv[2])
