"""The page of clauses by backends, in a real browser."""

import json

import pytest

from bench.sample import bench_report
from report.looking import copied_by, cut_off, is_in_sight
from report.samples import MARKUP, document, hostile, result, saved, whole_run
from trainconform.clauses import CLAUSES, RUN_CLAUSES
from trainconform.report import json_report
from verdicts import run_report

pytestmark = pytest.mark.browser
desktop_only = pytest.mark.parametrize("tab", ["desktop"], indirect=True)
phone_only = pytest.mark.parametrize("tab", ["phone"], indirect=True)

KNOWN = {"reason": "The position is not saved.", "cure": "Use StatefulDataLoader."}
LIGHTNING = whole_run(
    "lightning",
    result("resume.data-order", "known", known=KNOWN, passes_with=["StatefulDataLoader"]),
    result("crash.bit-flip", "violation"),
    result("state.buffers", stale=True),
    result("monitor.periodic", "unsupported", message="It has no monitor.", lacking_in="framework"),
    result("tensor.fill", "unsupported", message="Nobody wrote that part.", lacking_in="adapter"),
    result("text.padding", "unsupported", message="the adapter has no text part"),
)


@pytest.fixture(scope="module")
def three(tmp_path_factory, page_of):
    others = [whole_run("keras", result("snapshot.keeps-newest", "violation")), whole_run("reference")]
    return page_of(*saved(tmp_path_factory.mktemp("three"), LIGHTNING, *others))


@pytest.fixture(scope="module")
def fifteen(tmp_path_factory, page_of):
    others = [whole_run(f"framework{number}") for number in range(14)]
    return page_of(*saved(tmp_path_factory.mktemp("fifteen"), LIGHTNING, *others))


def shown(page):
    return page.locator("[data-clause]:visible").evaluate_all("rows => rows.map(row => row.dataset.clause)")


def columns(page):
    return [text.split("\n")[0] for text in page.locator("thead button:visible").all_inner_texts()]


def cell(page, clause, column=0):
    return page.locator(f'[data-clause="{clause}"] button').nth(column)


def opened(page):
    dialog = page.get_by_role("dialog")
    return dialog.locator("h2").inner_text() if dialog.is_visible() else None


def focused(page):
    return page.locator(":has(> :focus)").evaluate(
        "cell => [cell.parentElement.dataset.clause ?? null, cell.cellIndex]"
    )


def test_filters(tab, three):
    tab.goto(three)
    assert shown(tab) == list(CLAUSES)
    tab.get_by_label("✓ pass").uncheck()
    tab.get_by_label("unsupported").uncheck()
    assert shown(tab) == ["snapshot.keeps-newest", "resume.data-order", "crash.bit-flip"]
    tab.get_by_label("core", exact=True).uncheck()
    tab.get_by_label("Area").select_option("resume")
    assert (shown(tab), tab.locator("tr.area:visible").count()) == (["resume.data-order"], 1)
    assert tab.locator("output").inner_text() == f"1 of {len(CLAUSES)} clauses shown"


def test_choosing_a_backend_shows_what_it_fails(tab, three):
    tab.goto(three)
    tab.get_by_label("Backend", exact=True).select_option("lightning")
    assert (columns(tab), shown(tab)) == (
        ["lightning"],
        ["state.buffers", "resume.data-order", "crash.bit-flip"],
    )
    words = cell(tab, "resume.data-order").inner_text()
    assert words.splitlines() == ["✗ known failure", "passes with StatefulDataLoader", KNOWN["reason"]]
    assert "lightning: 2 failed (1 known)" in tab.locator("header").inner_text()
    tab.get_by_label("Backend", exact=True).select_option("reference")
    assert (shown(tab), tab.get_by_text("No clause matches").is_visible()) == ([], True)
    tab.get_by_label("Backend", exact=True).select_option("")
    assert (len(columns(tab)), shown(tab)) == (3, list(CLAUSES))


def test_the_address_keeps_the_cell_and_the_filters(tab, three):
    def view():
        return shown(tab), columns(tab), opened(tab), tab.locator("input:checked").count()

    tab.goto(three)
    history = [(tab.url, view())]
    for act in (
        lambda: tab.get_by_label("Backend", exact=True).select_option("lightning"),
        tab.get_by_label("core", exact=True).uncheck,
        cell(tab, "resume.data-order").click,
        lambda: tab.keyboard.press("Escape"),
        tab.locator("thead button").first.click,
        tab.get_by_role("button", name="Close").click,
    ):
        act()
        assert view() != history[-1][1]
        history.append((tab.url, view()))
    assert history[3][1][2] == "lightning, known failure: resume.data-order (strict)"
    for move, entries in ((tab.go_back, history[-2::-1]), (tab.go_forward, history[1:])):
        for entry in entries:
            move()
            assert (tab.url, view()) == entry
    for address, expected in history[2:6]:
        tab.goto(address)
        assert view() == expected
        tab.reload()
        assert view() == expected


@desktop_only
def test_an_address_for_another_page_shows_what_there_is(tab, three):
    tab.goto(f"{three}#backend=gone&area=%&clause=gone.too&of=keras")
    assert (len(columns(tab)), shown(tab), opened(tab)) == (3, list(CLAUSES), None)
    for level in ("core", "strict", "paddle"):
        tab.get_by_label(level, exact=True).uncheck()
    tab.reload()
    assert shown(tab) == []


@desktop_only
def test_reports_of_one_backend_have_addresses_of_their_own(tab, tmp_path, page_of):
    outcomes = {"pass": "1.0", "violation": "2.0", "error": "2.0"}
    runs = [
        document("mine", result("tensor.fill", name), version=version) for name, version in outcomes.items()
    ]
    tab.goto(page_of(*saved(tmp_path, *runs)))
    assert columns(tab) == ["mine 1.0", "mine 2.0", "mine 2.0 (2)"]
    cell(tab, "tensor.fill", 2).click()
    tab.reload()
    assert opened(tab) == "mine 2.0 (2), error: tensor.fill (core)"


def test_a_known_failure_has_its_fix_and_a_command_to_copy(tab, three):
    tab.goto(three)
    cell(tab, "resume.data-order").click()
    dialog = tab.get_by_role("dialog")
    names, texts = (dialog.locator(tag).all_inner_texts() for tag in ("dt", "dd"))
    assert (dict(zip(names, texts, strict=True))["fix"], "option" in names) == (KNOWN["cure"], False)
    assert "This is a failure too" in dialog.inner_text()
    assert "It passes with StatefulDataLoader" in dialog.inner_text()
    command = copied_by(dialog.get_by_role("button", name="Copy the rerun command"))
    assert command == "trainconform run mine --select resume.data-order"


@desktop_only
def test_selecting_text_leaves_the_dialog_open(tab, three):
    tab.goto(three)
    cell(tab, "snapshot.keeps-newest").dblclick()
    assert opened(tab)
    command = tab.get_by_role("dialog").locator("pre")
    command.dblclick(position={"x": 30, "y": 15})
    assert (bool(opened(tab)), tab.evaluate("String(getSelection()).trim()")) == (True, "trainconform")
    box = command.bounding_box()
    inside, outside = (box["x"] + box["width"] - 5, box["y"] + 15), (5, box["y"] + 15)
    for start, end in ((inside, outside), (outside, inside), (outside, outside)):
        assert opened(tab)
        tab.mouse.move(*start)
        tab.mouse.down()
        tab.mouse.move(*end, steps=3)
        tab.mouse.up()
    assert not opened(tab)


@desktop_only
def test_without_a_clipboard_the_button_selects_the_command(tab, three):
    tab.goto(f"{three}#clause=tensor.fill&of=keras")
    tab.evaluate("delete Navigator.prototype.clipboard")
    tab.get_by_role("button", name="Copy").click()
    assert tab.evaluate("String(getSelection())").strip() == "trainconform run mine --select tensor.fill"


@desktop_only
def test_the_grid_is_one_tab_stop_and_takes_the_arrow_keys(tab, three):
    tab.goto(three)
    tab.get_by_label("unsupported").focus()
    first, second, *_, last = CLAUSES
    for key, expected in [
        ("Tab", [None, 1]),
        ("ArrowDown", [first, 1]),
        ("ArrowLeft", [first, 1]),
        ("ArrowRight", [first, 2]),
        ("ArrowDown", [second, 2]),
        ("End", [second, 3]),
        ("PageDown", [list(CLAUSES)[11], 3]),
        ("Control+End", [last, 3]),
        ("ArrowDown", [last, 3]),
        ("Home", [last, 1]),
    ]:
        tab.keyboard.press(key)
        assert focused(tab) == expected, key
    tab.keyboard.press("Enter")
    assert last in opened(tab)
    tab.keyboard.press("Escape")
    assert focused(tab) == [last, 1]
    assert (
        tab.locator("table button").evaluate_all("all => all.filter(each => each.tabIndex >= 0).length") == 1
    )
    tab.get_by_label("Backend", exact=True).select_option("keras")
    tab.get_by_label("unsupported").focus()
    for key in ("Tab", "ArrowRight", "ArrowDown", "ArrowDown"):
        tab.keyboard.press(key)
    assert focused(tab) == ["snapshot.keeps-newest", 2]


@desktop_only
def test_names_stay_and_the_focused_cell_is_never_under_them(tab, fifteen):
    tab.goto(fifteen)
    tab.locator("thead button").first.focus()
    for key in ["Control+End", *["PageUp", "ArrowLeft", "ArrowLeft", "ArrowUp"] * 7, "PageDown", "End"]:
        tab.keyboard.press(key)
        clause, column = focused(tab)
        assert is_in_sight(tab.locator(":focus")), key
        assert is_in_sight(tab.locator("thead th").nth(column)), key
        assert is_in_sight(tab.locator(f'[data-clause="{clause}"] th')), key
    assert tab.evaluate("scrollY > innerHeight && scrollX > 0")


@desktop_only
@pytest.mark.parametrize(
    ("clause", "in_cell", "in_dialog"),
    [
        ("monitor.periodic", "not in the framework", "The framework lacks this"),
        ("tensor.fill", "not in the adapter", "no verdict on the framework"),
        ("text.padding", "unsupported", "does not say whether the framework lacks this"),
    ],
)
def test_an_unsupported_cell_says_who_lacks_the_feature(tab, three, clause, in_cell, in_dialog):
    tab.goto(three)
    assert cell(tab, clause).inner_text().endswith(in_cell)
    cell(tab, clause).click()
    assert in_dialog in tab.get_by_role("dialog").inner_text()


@desktop_only
def test_a_partial_run_says_what_was_selected(tab, tmp_path, page_of):
    run_report("plain:PlainBackend", tmp_path, "--select", "tensor.f*", "--level", "core")
    unrecorded = document("old", among=[name for name in CLAUSES if name.startswith(("text.", "graph.exp"))])
    on_store = document("whole", among=RUN_CLAUSES, selection={"select": [], "level": []})
    on_store["backend"]["store"] = "s3"
    tab.goto(page_of(tmp_path / "report.json", *saved(tmp_path, unrecorded, on_store)))
    selected, namely = tab.locator(".notice:visible").all_inner_texts()
    assert f"only 1 of {len(CLAUSES)} clauses, selected with --select 'tensor.f*' --level core" in selected
    assert "graph.export-round-trip" in namely
    assert "text.*" in namely
    found = [cell(tab, name, at).inner_text() for name in ("state.buffers", "store.resumes") for at in (0, 1)]
    assert found == ["not selected", "not in report", "needs --store", "needs --store"]


@phone_only
@pytest.mark.parametrize("state", ["", "#backend=lightning", "#clause=resume.data-order&of=lightning"])
def test_nothing_is_cut_off_on_a_phone(tab, fifteen, state):
    tab.goto(fifteen + state)
    assert cut_off(tab) == []
    if not state:
        assert cell(tab, "crash.bit-flip", 14).inner_text().split() == ["framework13", "✓", "pass"]


def test_benchmarks_stand_side_by_side(tab, tmp_path, page_of):
    benches = [bench_report(), bench_report(name=MARKUP, machine=MARKUP, warnings=["the machine was busy"])]
    tab.goto(page_of(*saved(tmp_path, *(json.loads(json_report.render(each)) for each in benches))))
    section = tab.locator("#benchmarks")
    assert section.locator("tbody tr").first.inner_text().count("2.00x 1.00 s") == 2
    for words in ("floor 500 ms", "not measured", "SIGSEGV", "the machine was busy", "save every", MARKUP):
        assert words in section.inner_text()
    assert (tab.get_by_role("grid").count(), tab.locator("img").count(), cut_off(tab)) == (0, 0, [])


def test_a_backends_text_stays_text(tab, tmp_path, page_of):
    tab.goto(page_of(*saved(tmp_path, hostile(MARKUP), document("mine", result("tensor.fill")))))
    tab.get_by_label("Backend", exact=True).select_option(index=1)
    tab.get_by_label("Area").select_option(MARKUP.partition(".")[0])
    tab.get_by_role("button", name="violation").click()
    tab.reload()
    assert (len(shown(tab)), tab.get_by_role("dialog").inner_text().count(MARKUP) > 20) == (1, True)
    tab.keyboard.press("Escape")
    tab.get_by_label("Area").select_option("")
    tab.get_by_role("button", name="known").click()
    assert "docs say that it behaves this way" in tab.get_by_role("dialog").inner_text()
    assert (tab.locator("img, a").count(), tab.locator("script").count(), cut_off(tab)) == (0, 1, [])


@desktop_only
def test_it_reads_without_colour(tab, three):
    tab.goto(three)
    assert tab.locator("td").evaluate_all(
        "cells => cells.every(td => td.innerText.includes(td.dataset.outcome))"
    )
