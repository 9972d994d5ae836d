"""A known deviation excuses what it was written for, and hides nothing else."""

import json
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainconform.clauses import CLAUSES
from trainconform.harness import verdict
from trainconform.harness.excuses import Excuses, Scope, matches
from trainconform.independence import INDEPENDENT
from trainconform.report import detail
from trainconform.result import Outcome, Result
from verdicts import TESTS, judge_all, run_report

FILES = "state.file-round-trip"
NEWEST = "snapshot.keeps-newest"


@pytest.fixture
def judged(tmp_path):
    def judge(backend, clause, *entries):
        lines = ["format = 2"]
        for entry in entries:
            keys = {"clause": clause, "versions": "*", "reason": "Why."}
            keys |= entry if isinstance(entry, dict) else {"scenario": entry}
            lines += ["[[deviation]]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
        (tmp_path / "known.toml").write_text("\n".join(lines))
        backend = backend if ":" in backend else f"suite.twice_faulty:{backend}"
        return judge_all(backend, clause, known=tmp_path / "known.toml")[0]

    return judge


def test_a_violation_after_an_excused_one_is_new(judged):
    result = judged("LosesTwoDtypes", FILES, "*int64*")
    assert (result.outcome, "float64" in result.scenario) == ("violation", True)
    assert ["int64" in each["scenario"] for each in result.excused] == [True]
    assert result.notes[0] == 'this is new: the clause\'s known deviations are for "*int64*"'
    assert "--known" in result.rerun
    assert "known" not in dict(detail.fields(result))


def test_each_cause_has_its_entry(judged):
    result = judged("LosesTwoDtypes", FILES, {"scenario": "*float64*", "reason": "Other."}, "*int64*")
    assert (result.outcome, result.stale, result.untried, result.reason) == ("known", False, "", "Why.")
    assert [each["reason"] for each in result.excused] == ["Why.", "Other."]


@pytest.mark.parametrize(("idle", "stale"), [("*bool*", True), ("no such scenario", False)])
def test_an_entry_whose_scenario_passes_is_stale(judged, idle, stale):
    result = judged("LosesTwoDtypes", FILES, "*64*", idle)
    assert (result.outcome, result.stale) == ("known", stale)
    assert idle in result.notes[-1]


def test_no_entry_is_stale_in_a_clause_that_did_not_run_whole(judged):
    result = judged("suite.declaring:Incomplete", "state.round-trip", "*")
    assert (result.outcome, result.stale) == ("pass", False)


def test_a_clause_that_cannot_go_on_says_so(judged):
    result = judged("DiesOfOneDtype", FILES, "*int64*", "*bool*")
    assert (result.outcome, result.stale) == ("known", False)
    assert dict(detail.fields(result))["untried"] == "whatever comes after the known deviation"


def test_an_error_after_an_excused_violation_counts(judged):
    assert judged("BreaksAfterOneDtype", FILES, "*").outcome == "error"


def test_a_pinned_finding_does_not_excuse_a_worse_one(judged):
    mild = {"scenario": "*", "finding": "*expected [960, *]; actual: [950, 960, *]"}
    worse = judged("faulty:KeepsOldest", NEWEST, mild)
    assert (worse.outcome, worse.excused) == ("violation", [])
    assert "the known finding is" in worse.notes[0]
    later = judged("OneTooMany", NEWEST, mild)
    assert (later.outcome, later.actual, len(later.excused)) == ("violation", "[4, 6]", 1)


def test_graph_mode_is_tried_after_an_excused_eager_mode(judged):
    result = judged("faulty:RoundsToHalf", "state.round-trip", "eager mode; *")
    assert (result.outcome, result.scenario) == ("violation", "graph mode; two dense layers")
    assert [each["scenario"] for each in result.excused] == ["eager mode; two dense layers"]
    assert result.untried.startswith("in eager mode")


def test_a_sweep_goes_on_to_its_last_point(judged):
    result = judged("ForgetsItsPlace", "resume.loader-state", "*")
    assert (result.outcome, result.untried) == ("known", "")
    assert len({each["scenario"] for each in result.excused}) == len(result.excused) > 3


def test_a_control_is_never_excused():
    with (
        verdict.excusing(Excuses((Scope(),), independent=("*",))),
        pytest.raises(verdict.NotRun),
        verdict.as_control("the control fails", see="another clause"),
        verdict.scenario("plain", independent=True),
    ):
        raise verdict.Violation("it", "works", "fails")


def test_the_sample_of_format_2_keeps_its_meaning():
    known = TESTS / "suite" / "samples" / "known-2.toml"
    (result,) = judge_all("faulty:KeepsAllWhenTheLimitIsOne", NEWEST, known=known)
    assert (result.outcome, result.reason, result.untried) == ("known", "A limit of 1 means no limit.", "")


def test_the_printed_entry_excuses_its_violation(tmp_path):
    arguments = ["faulty:KeepsAllWhenTheLimitIsOne", tmp_path, "--select", NEWEST]
    done, _ = run_report(*arguments)
    entry = done.stdout[done.stdout.index("[[deviation]]") :].partition("\n\n")[0]
    (tmp_path / "known.toml").write_text(f"format = 2\n{entry}")
    done, results = run_report(*arguments, "--known", tmp_path / "known.toml")
    assert (done.returncode, results[NEWEST]["outcome"]) == (0, "known")


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters() | st.sampled_from("[]!?*\\\"' \n")))
def test_any_text_gives_an_entry_that_covers_it(text):
    violation = Result(NEWEST, "core", Outcome.VIOLATION, f"it: {text}", scenario=text)
    (entry,) = tomllib.loads(detail.entry_for(violation))["deviation"]
    assert Scope((entry["scenario"],), (entry["finding"],)).covers(text, violation.message)


@pytest.mark.parametrize(
    ("pattern", "text"),
    [("keep [12]", "keep 1"), ("keep ?", "keep 1"), ("keep 1", "keep 12"), ("a.c", "abc")],
)
def test_only_a_star_is_special(pattern, text):
    assert matches(pattern, [pattern]) and not matches(text, [pattern])


def test_independent_scenarios_are_of_clauses_that_exist():
    assert INDEPENDENT.keys() <= CLAUSES.keys()
