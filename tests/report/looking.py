"""What a user of a page sees."""

IS_ON_TOP = """element => {
    const box = element.getBoundingClientRect();
    const corners = [[box.left + 3, box.top + 3], [box.right - 3, box.bottom - 3]];
    return corners.every(([x, y]) => element.contains(document.elementFromPoint(x, y)));
}"""
CUT_OFF = """() => [...document.body.querySelectorAll("*")]
    .filter((each) => each.checkVisibility() && !each.closest("svg, select"))
    .filter((each) => each.getBoundingClientRect().right > innerWidth + 1
        || each.scrollWidth > each.clientWidth + 1)
    .map((each) => each.outerHTML.slice(0, 80))"""


def is_in_sight(locator):
    """Inside the window, and under nothing."""
    return locator.evaluate(IS_ON_TOP)


def cut_off(page):
    return page.evaluate(CUT_OFF)


def copied_by(button):
    button.click()
    button.filter(has_text="Copied").wait_for()
    return button.page.evaluate("navigator.clipboard.readText()")
