"""Draws the README's picture from the page that `tox -m matrix` writes. It needs Playwright and Chromium.

python docs/matrix_picture.py build/matrix.html docs/matrix.png
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.goto(Path(sys.argv[1]).resolve().as_uri() + "#failures=only&level=core&area=crash")
    page.set_viewport_size({"width": max(1600, page.evaluate("document.body.scrollWidth")), "height": 2000})
    bottom = page.evaluate("document.querySelector('table').getBoundingClientRect().bottom")
    page.set_viewport_size(page.viewport_size | {"height": round(bottom) + 8})
    page.screenshot(path=sys.argv[2])
