"""Plots show the difference. tests/suite/test_faulty_backends.py checks each resume violation's data."""

import math
from dataclasses import asdict, replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from report.looking import cut_off
from report.samples import document, saved
from trainconform.comparison import compared, series
from trainconform.report import plot
from trainconform.result import Outcome, Result
from verdicts import judge_all

VIOLATION = Result("resume.exact", "strict", Outcome.VIOLATION)
# By faulty backend: its clause, the marked position, the first panel and the start of that panel's reading.
CASES = {
    "TrainsAgainFromTheStart": ("resume.step-count", "step 1", "updates", "expected 0; actual 1"),
    "CountsTheLimitFromEachStart": ("resume.step-count", "step 13", "updates", "expected 0; actual 1"),
    "RestartsDropout": (
        "resume.random-state",
        "step 9",
        "dropout's random draws",
        "expected 9; actual 1, as",
    ),
    "ForgetsTheMoments": ("resume.optimizer", "step 5", "weights", "expected 0; actual 0.0"),
    "SavesWhatItCountedSinceItsStart": (
        "resume.exact",
        "step 5",
        "learning rate",
        "expected 0.005; actual 0.01",
    ),
    "AppendsToItsLog": ("resume.log-history", "logged step or epoch 5", "log rows", "expected 1; actual 2"),
}


@pytest.fixture(scope="module")
def violations():
    return {name: judge_all(f"faulty:{name}", case[0])[0] for name, case in CASES.items()}


@pytest.mark.slow
@pytest.mark.browser
def test_a_resume_violation_opens_to_its_difference(tab, tmp_path, page_of, violations):
    address = page_of(*saved(tmp_path, *(document(name, asdict(each)) for name, each in violations.items())))
    for name, (clause, position, shown, reading) in CASES.items():
        tab.goto(f"{address}#clause={clause}&of={name}")
        assert tab.locator(".plot h3").inner_text().endswith(f"first differs at {position}")
        panel = tab.locator(".panel").first
        assert panel.get_attribute("data-series") == shown
        assert panel.locator("p").inner_text().startswith(f"At {position}: {reading}")
        band, flags = (panel.locator(part).bounding_box() for part in (".first", ".flagged"))
        assert band["x"] <= flags["x"] + 3 <= band["x"] + band["width"]
        assert panel.locator(".different").bounding_box()["width"] > 0
    if tab.viewport_size["width"] < 400:
        assert cut_off(tab) == []


def laid_out(expected, actual):
    return plot.lay_out(replace(VIOLATION, comparison=compared("step", [series("x", "", expected, actual)])))


def test_the_start_of_a_growing_gap_is_not_hidden_by_its_end():
    (panel,) = laid_out({1: [0], 2: [0], 3: [0]}, {1: [0], 2: [1e-9], 3: [0.5]}).panels
    assert panel.expected[1][1] - panel.different[0][1] > 15


def test_a_difference_in_the_last_bit_is_spelled_out():
    (panel,) = laid_out({1: [0.1]}, {1: [math.nextafter(0.1, 1)]}).panels
    assert panel.reading == "At step 1: expected 0.10000000000000001; actual 0.10000000000000002."


def test_a_released_report_is_plotted_only_if_it_recorded_the_difference():
    straight = [{"step": step, "samples": [step], "loss": 1 / step} for step in (1, 2, 3)]
    old = replace(
        VIOLATION, subject="step 3, samples", course={"straight": straight, "resumed": straight[1:]}
    )
    assert plot.lay_out(old) is None
    resumed = [straight[1], straight[2] | {"samples": [1]}]
    figure = plot.lay_out(replace(old, course={"straight": straight, "resumed": resumed}))
    assert (figure.first, [each.name for each in figure.panels], figure.equal) == (
        "step 3",
        ["samples"],
        ["loss"],
    )


RUNS = st.dictionaries(
    st.integers(-(10**15), 10**15) | st.integers(0, 3), st.lists(st.floats(), max_size=3), max_size=5
)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(RUNS, RUNS)
def test_any_values_are_drawn_inside_the_frame(expected, actual):
    figure = laid_out(expected, actual)
    for panel in figure.panels if figure else []:
        for x, y in panel.expected + panel.same + panel.different:
            assert (plot.LEFT <= x <= plot.RIGHT, plot.TOP <= y <= plot.BOTTOM) == (True, True)
