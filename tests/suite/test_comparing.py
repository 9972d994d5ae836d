"""`report` and `diff` read any report of ours, and nothing else."""

import dataclasses
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from trainconform.cli import main
from trainconform.result import Result
from verdicts import TESTS

SAMPLE = TESTS / "suite" / "samples" / "report-1.json"


def write(path, encoding="utf-8", **outcomes):
    results = [
        {"clause": f"state.{name}", "level": "core", "outcome": outcome, "later field": 1}
        for name, outcome in outcomes.items()
    ]
    backend = {"name": "mine", "version": path.stem, "device": "cpu"}
    path.write_text(json.dumps({"format": 1, "backend": backend, "results": results}), encoding)
    return str(path)


@pytest.mark.parametrize(
    ("old", "new", "word", "status"),
    [
        *(
            ("pass", new, "regression", 1)
            for new in ("violation", "known", "not-run", "unsupported", "error")
        ),
        ("known", "timeout", "regression", 1),
        ("known", "error", "regression", 1),
        ("violation", "pass", "fixed", 0),
        ("known", "violation", "changed", 0),
        ("not-run", "pass", "changed", 0),
    ],
)
def test_diff_names_each_change(tmp_path, capsys, old, new, word, status):
    first = write(tmp_path / "1.json", "utf-8-sig", buffers=old, same="pass", dropped="known")
    second = write(tmp_path / "2.json", "utf-16", buffers=new, same="pass", added="violation")
    assert main(["diff", first, second]) == status
    shown = capsys.readouterr().out
    assert f"{word}: state.buffers (core): {old} -> {new}" in shown
    assert "state.same" not in shown
    assert "state.dropped" in shown and "state.added" in shown


def write_result(path, outcome, **fields):
    document = json.loads(SAMPLE.read_text())
    document["results"][0] |= {"outcome": outcome, **fields}
    path.write_text(json.dumps(document))
    return str(path)


ENTRY = {"reason": "Why."}
ELSEWHERE = {"scenario": "keep 1", "finding": "none is left", "reason": "Why."}


@pytest.mark.parametrize(
    ("old", "new", "fields", "words", "status"),
    [
        (
            "known",
            "known",
            {"message": "none is left"},
            "changed: .*other findings.*was.*now.*none is left",
            0,
        ),
        ("known", "known", {"excused": [ELSEWHERE]}, "changed: .*now +keep 1", 0),
        ("known", "violation", {"scenario": "keep 1"}, "regression: snapshot", 1),
        ("known", "violation", {"message": "none is left", "known": ENTRY}, "regression: snapshot", 1),
        ("known", "violation", {"message": "in other words"}, "changed: snapshot", 0),
        ("known", "violation", {}, "changed: snapshot.*now +snapshots left", 0),
        ("known", "known", {"passes_with": ["safe"]}, "known -> known; passes with safe", 0),
        ("pass", "pass", {"incomplete": ["install strace"]}, "regression: .*incomplete.*install strace", 1),
        ("pass", "pass", {"partial": "2 of 9"}, "changed: .*partial: 2 of 9", 0),
        ("known", "pass", {"incomplete": ["install strace"]}, "fixed: 0", 0),
    ],
)
def test_diff_looks_past_the_outcome(tmp_path, capsys, old, new, fields, words, status):
    reports = write_result(tmp_path / "1.json", old), write_result(tmp_path / "2.json", new, **fields)
    assert main(["diff", *reports]) == status
    assert re.search(words, capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "'/tmp/trainconform-a1_b2c3d/x0y1z2w3/q_w_e_r_/run/a'",
            "'/my/trainconform-zzzzzzzz/aaaaaaa1/b2222222/run/a'",
        ),
        ("run/tmpa1b2c3d4.ckpt", "run/tmpzz_zz_zz.ckpt"),
        ("it hung for 20.3 s", "it hung for 21 s"),
        ("<File at 0x7f3a00c0ffee> (pid 12)", "<File at 0x55aa00000010> (pid 345)"),
    ],
)
def test_paths_and_timings_are_no_change(tmp_path, capsys, old, new):
    first = write_result(tmp_path / "1.json", "known", message=old)
    assert main(["diff", first, write_result(tmp_path / "2.json", "known", message=new)]) == 0
    assert "changed: 0" in capsys.readouterr().out


def test_a_pass_that_the_new_report_lacks_is_lost_unless_it_is_left_out(tmp_path, capsys):
    first = write(tmp_path / "1.json", buffers="pass", **{"round-trip": "pass"})
    second = write(tmp_path / "2.json", buffers="pass")
    assert main(["diff", first, second]) == 1
    assert "state.round-trip" in capsys.readouterr().out
    assert main(["diff", first, second, "--select", "state.buffers"]) == 0


def test_reports_with_nothing_in_common_are_no_success(tmp_path, capsys):
    assert (
        main(
            ["diff", write(tmp_path / "1.json", a="pass", b="not-run"), write(tmp_path / "2.json", b="pass")]
        )
        == 2
    )
    assert "nothing to compare" in capsys.readouterr().err


def test_the_sample_of_format_1_still_opens(tmp_path):
    assert main(["diff", str(SAMPLE), str(SAMPLE)]) == 0
    assert main(["report", str(SAMPLE), "--html", str(tmp_path / "page.html")]) == 0
    assert "[8, 10, 12, 14, 16]" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ("", "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ('{"tests": []}', "is not a trainconform report"),
        ('{"format": 2}', "has format 2, and this trainconform reads up to 1; upgrade it"),
        ('{"format": 1}', "missing required field `backend`"),
        (SAMPLE.read_text().replace('"violation"', '"maybe"'), "'maybe' - at `$.results[0].outcome`"),
    ],
    ids=range(7),
)
def test_other_files_are_refused_and_an_earlier_page_stays(tmp_path, capsys, text, words):
    path, page = tmp_path / "other.json", tmp_path / "page.html"
    page.write_text("earlier")
    if text is not None:
        path.write_text(text)
    for command in (["diff", SAMPLE, path], ["report", SAMPLE, path, "--html", page]):
        assert main(list(map(str, command))) == 2
        message = capsys.readouterr().err
        assert words in message and str(path) in message
    assert page.read_text() == "earlier"


def test_a_report_is_never_overwritten_by_the_page(tmp_path):
    first, second = write(tmp_path / "1.json", a="pass"), write(tmp_path / "2.txt", a="pass")
    assert main(["report", "--html", first, second]) == main(["report", second, "--html", second]) == 2
    assert main(["diff", first, second]) == 0


JUNK = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["straight", "resumed", "step", "samples", "loss", "link", "disclaimed"]), inner
        )
    ),
    max_leaves=8,
)


@settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from([each.name for each in dataclasses.fields(Result)]), JUNK)
def test_any_value_in_any_field_gives_a_page_or_a_refusal(tmp_path, field, value):
    document = json.loads(SAMPLE.read_text())
    document["results"][0][field] = value
    (tmp_path / "report.json").write_text(json.dumps(document))
    outputs = ["--html", str(tmp_path / "page.html"), "--markdown", str(tmp_path / "page.md")]
    assert main(["report", str(tmp_path / "report.json"), *outputs]) in (0, 2)


def test_an_interrupted_write_leaves_the_earlier_page_and_nothing_else(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (page := tmp_path / "page.html").write_text("earlier")
    monkeypatch.setattr(type(page), "replace", interrupt)
    assert main(["report", str(SAMPLE), "--html", str(page)]) == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]
